"""`lrpilot.Task`: a training job in the parts that people already have."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.errors import UserError, refuse
from lrpilot.fields import COUNT, POSITIVE, WHOLE
from lrpilot.pilot import Pilot, unsteered
from lrpilot.tasks import sources
from lrpilot.tasks.base import VALIDATIONS, BaseTask, Score, evaluating
from lrpilot.tasks.blame import blamed_on
from lrpilot.tasks.randomness import PrivateRandomness, own_stream_once_seeded, seeds_varied
from lrpilot.tasks.sources import Batches
from lrpilot.tasks.user_code import running_users_code
from lrpilot.watch.roles import param_groups

STREAM_BATCHES = 200  # that score a held-out stream without an end
_FORMS = {
    "model": "lambda: MyModel()",
    "loss": "lambda model, batch: criterion(model(batch[0]), batch[1])",
    "optimizer": "lambda groups: torch.optim.AdamW(groups)",
    "metric": "lambda model, batch: (model(batch[0]).argmax(-1) == batch[1]).float().mean()",
}


@dataclass(frozen=True, eq=False)
class Task(BaseTask):
    """Your own training job, for `--task module:function` and `gymnasium.make(..., task=)`.

    Args:
        model: returns a fresh `nn.Module` at each call.
        train, val, test: each yields batches again and again: a DataLoader, a list, or a function
            that returns an iterator. Without `test`, `compare` reports on half of `val`.
        loss: from the model and a batch, which is on the device, to the batch's mean loss.
        optimizer: from `param_groups(model)` to an optimizer. The rate that it is built with is
            the untuned default that a controller is compared with. Or `lrpilot.Pilot` itself.
        steps: optimizer steps in a run.
        clip: the largest norm of the gradient.
        metric: from the model and a held-out batch to the batch's mean score, such as accuracy.
            It takes the loss's place as the objective of training, the verdict and `compare`.
        maximize: whether a higher metric is better.
        validations: how often in a run the controller is told the validation loss, as by
            `PilotLR.observe_validation`. 0 is for a loop that never does.
        roles, example: as `param_groups` takes them. Give the same in the loop that you deploy to.
    """

    model: Callable[[], nn.Module]
    train: Batches
    val: Batches
    loss: Callable[[nn.Module, Any], Tensor]
    optimizer: Callable[..., Optimizer]
    steps: int
    clip: float | None = None
    test: Batches | None = None
    name: str = ""
    _: KW_ONLY
    metric: Callable[[nn.Module, Any], Tensor | float] | None = None
    maximize: bool = False
    validations: int = VALIDATIONS
    roles: Mapping[str, str] | None = None
    example: Any = field(default=None, repr=False)
    place: torch.device = field(default=torch.device("cpu"), repr=False)  # lrpilot sets it

    def __post_init__(self) -> None:
        refuse([f"Task's {problem}" for problem in self._problems()])

    def _problems(self) -> Iterator[str]:
        for name, form in _FORMS.items():
            value = getattr(self, name)
            is_function = callable(value) and not isinstance(value, nn.Module)
            if not is_function and (name, value) != ("metric", None):
                yield f"{name} is a {type(value).__name__}; give a function, such as {form}."
        for name, source in self._sources.items():
            if isinstance(source, Iterator):
                yield (
                    f"{name} is an iterator, which cannot start again. Give a DataLoader, a list, "
                    "or the function that makes the iterator, uncalled."
                )
            elif not (callable(source) or isinstance(source, Iterable)):
                yield f"{name} is a {type(source).__name__}; give batches, such as a DataLoader."
        for name, (is_good, wanted) in {"steps": COUNT, "validations": WHOLE}.items():
            if not is_good(value := getattr(self, name)):
                yield f"{name} is {value!r}; it must be {wanted}."
        if self.clip is not None and not (isinstance(self.clip, int | float) and self.clip > 0):
            yield f"clip is {self.clip!r}; it must be {POSITIVE[1]}, or None."
        if self.maximize not in (True, False):
            yield f"maximize is {self.maximize!r}; it must be True or False."
        elif self.maximize and self.metric is None:
            yield "maximize is for a metric; the loss is always minimised. Give metric= too."

    @property
    def _sources(self) -> dict[str, Batches]:
        test = {} if self.test is None else {"test": self.test}
        return {"train": self.train, "val": self.val, **test}

    @functools.cached_property
    def _endless(self) -> list[str]:
        """The held-out parts that cannot be scored whole."""
        endless = []
        for part in self._sources.keys() - {"train"}:
            with self.blaming(part), self.randomness(0).active():
                endless += [] if sources.ends(self._sources[part]) else [part]
        return sorted(endless)

    @property
    def device(self) -> torch.device:
        return self.place

    @property
    def title(self) -> str:
        return f"{self.name}, {self.steps} steps"

    @property
    def notes(self) -> list[str]:
        return [
            f"Note: the task's {part} does not seem to end, so its first {STREAM_BATCHES} batches "
            "are scored. One with a length is scored whole."
            for part in self._endless
        ]

    @property
    def steps_per_epoch(self) -> float | None:
        with contextlib.suppress(TypeError):  # a DataLoader of a stream has a `len` that raises
            return len(self.train) or None  # type: ignore[arg-type]
        return None

    def blaming(self, part: str) -> contextlib.AbstractContextManager[None]:
        return blamed_on(f"{self.name or 'Task'}: {part}")

    def _setting_up(self, part: str) -> contextlib.AbstractContextManager[None]:
        return running_users_code(f"{self.name or 'Task'}: {part}")

    def with_test(self) -> Self:
        if self.test is not None:
            return self
        with self.blaming("val"), self.randomness(0).active():
            val, test = sources.halves(self.val)
        return dataclasses.replace(self, val=val, test=test)

    def randomness(self, seed: int) -> PrivateRandomness:
        return PrivateRandomness(self.device, seed, sources.generators_of(self._sources.values()))

    def new_model(self, seed: int) -> nn.Module:
        with self.randomness(seed).active(), seeds_varied(seed), self._setting_up("model()"):
            model = self.model()
            if not isinstance(model, nn.Module):
                raise UserError(f"it returned {type(model).__name__}. Return a torch.nn.Module.")
            # `from_pretrained` returns a model in eval mode.
            return (model if model.training else model.train()).to(self.device)

    @property
    def role_hints(self) -> dict[str, Any]:
        return {"example": sources.to_device(self.example, self.device), "roles": self.roles}

    def groups_of(self, model: nn.Module) -> list[dict[str, Any]]:
        with self.blaming("param_groups(model)"):
            return param_groups(model, **self.role_hints)

    def optimizer_for(self, model: nn.Module) -> Optimizer:
        if self.optimizer is not Pilot:
            return super().optimizer_for(model)
        with self.blaming("Pilot(model)"):
            return unsteered(model, **self.role_hints)

    def new_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        with self.randomness(0).active(), self._setting_up("optimizer(groups)"):
            optimizer = self.optimizer(groups)
            if not isinstance(optimizer, Optimizer):
                kind = type(optimizer).__name__
                raise UserError(f"it returned {kind}. Return the optimizer alone.")
        return optimizer

    def _read(self, part: str, batches: Iterator[Any]) -> Iterator[Any]:
        with self.blaming(part):
            for batch in batches:
                yield sources.to_device(batch, self.device)

    def batches(self, seed: int) -> Iterator[Any]:
        """Read them with the run's `randomness` active."""
        stream = itertools.chain.from_iterable(sources.passes(self.train))
        return self._read("train", own_stream_once_seeded(stream, self.device, seed + 2))

    def held_out(self, part: str) -> Iterator[Any]:
        part = part if part in self._sources else "val"
        one_pass = itertools.islice(sources.passes(self._sources[part]), 1)
        batches = self._read(part, itertools.chain.from_iterable(one_pass))
        return itertools.islice(batches, STREAM_BATCHES if part in self._endless else None)

    def batch_loss(self, model: nn.Module, batch: Any) -> Tensor:
        with self.blaming("loss(model, batch)" + " on held-out data" * (not model.training)):
            loss = _unless_diverged(self.loss, model, batch)
            if not torch.is_tensor(loss):
                cure = "its `.loss`" if hasattr(loss, "loss") else "the loss as a tensor"
                raise UserError(f"it returned a {type(loss).__name__}. Return {cure}.")
            if loss.numel() != 1:
                raise UserError(f"it returned shape {tuple(loss.shape)}. Return its mean.")
        return loss.reshape(())

    def _batch_metric(self, model: nn.Module, batch: Any) -> Tensor:
        assert self.metric is not None
        with self.blaming("metric(model, batch)"):
            value = _unless_diverged(self.metric, model, batch)
            try:
                return torch.as_tensor(value, dtype=torch.float64, device=self.device).mean()
            except (TypeError, ValueError) as error:
                kind = type(value).__name__
                raise UserError(f"it returned a {kind}. Return one number.") from error

    def score(self, model: nn.Module, part: str) -> Score:
        """Batches count by their size. A loss that draws noise gets the same noise every time."""
        outputs, values, sizes = list[Tensor](), [], []

        def keep_first(module: nn.Module, inputs: Any, result: Any) -> None:
            if not outputs and (found := sources.first_tensor(result)) is not None:
                outputs.append(found.flatten(0, -2)[:256] if found.dim() > 1 else found[None])

        hook = model.register_forward_hook(keep_first)
        with hook, evaluating(model), self.randomness(0).active():
            for batch in self.held_out(part):
                sizes.append(sources.size_of(batch))
                values.append(self.batch_loss(model, batch).double())
                if self.metric is not None:
                    values.append(self._batch_metric(model, batch))
        table = torch.stack(values).cpu().view(len(sizes), -1)  # [batches, loss and any metric]
        loss, *metric = (torch.tensor(sizes).double() @ table / sum(sizes)).tolist()
        return Score(loss, None, outputs or [torch.zeros(1, 1, device=self.device)], *metric)

    def content(self, seed: int) -> Iterator[Any]:
        yield self.steps, self.clip
        with self.randomness(seed + 1).active():
            yield from itertools.islice(self.batches(seed), self.steps)
            for part in ("val", "test"):
                yield from self.held_out(part)


def _unless_diverged(function: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
    """NaN where it refuses the outputs of a diverged model, as `torch.distributions` does."""
    try:
        return function(model, batch)
    except (ValueError, RuntimeError, AssertionError) as error:
        total = torch.stack([p.float().sum() for p in model.parameters()]).sum()
        if total.isfinite() and not re.search(r"\bnan\b", str(error)):
            raise
        return total * math.nan
