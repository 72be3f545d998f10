"""`lrpilot.Task`: a training job in the parts that people already have."""

import contextlib
import copy
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lrpilot.errors import UserError, refuse
from lrpilot.fields import COUNT, POSITIVE
from lrpilot.tasks.base import BaseTask, Score, evaluating
from lrpilot.tasks.randomness import PrivateRandomness

Batches = Iterable[Any] | Callable[[], Iterable[Any]]
STREAM_BATCHES = 200  # that score a held-out stream without a length, which may never end


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):  # tensors, and the batches of Hugging Face and of graph libraries
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [to_device(part, device) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    return batch


def _first_tensor(value: Any) -> Tensor | None:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return next((leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.dim()), None)


def _length(source: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(source)
    return None


@dataclass(frozen=True, eq=False)
class Task(BaseTask):
    """Your own training job, for `--task module:function` and `gymnasium.make(..., task=)`.

    Args:
        model: returns a fresh `nn.Module` at each call.
        train, val, test: each yields batches again and again: a DataLoader, a list, or a function
            that returns an iterator. Without `test`, results are reported on `val`.
        loss: from the model and a batch, which is on the device, to the batch's mean loss.
        optimizer: from `param_groups(model)` to an optimizer. The rate that it is built with is
            the untuned default that a controller is compared with.
        steps: optimizer steps in a run.
        clip: the largest norm of the gradient.
        metric: from the model and a held-out batch to the batch's mean score, such as accuracy.
            It takes the loss's place as the objective of training, the verdict and `compare`.
        maximize: whether a higher metric is better.
    """

    model: Callable[[], nn.Module]
    train: Batches
    val: Batches
    loss: Callable[[nn.Module, Any], Tensor]
    optimizer: Callable[[list[dict[str, Any]]], Optimizer]
    steps: int
    clip: float | None = None
    test: Batches | None = None
    name: str = ""
    _: KW_ONLY
    metric: Callable[[nn.Module, Any], Tensor | float] | None = None
    maximize: bool = False
    place: torch.device = field(default=torch.device("cpu"), repr=False)  # lrpilot sets it

    def __post_init__(self) -> None:
        refuse([f"Task's {problem}" for problem in self._problems()])

    def _problems(self) -> Iterator[str]:
        for name, form in {
            "model": "lambda: MyModel()",
            "loss": "lambda model, batch: criterion(model(batch[0]), batch[1])",
            "optimizer": "lambda groups: torch.optim.AdamW(groups)",
        }.items():
            if isinstance(value := getattr(self, name), nn.Module) or not callable(value):
                yield f"{name} is a {type(value).__name__}; give a function, such as {form}."
        for name, source in self._sources().items():
            if isinstance(source, Iterator):
                yield (
                    f"{name} is an iterator, which cannot start again. Give a DataLoader, a list, "
                    "or the function that makes the iterator, uncalled."
                )
            elif not (callable(source) or isinstance(source, Iterable)):
                yield f"{name} is a {type(source).__name__}; give batches, such as a DataLoader."
        if not COUNT[0](self.steps):
            yield f"steps is {self.steps!r}; it must be {COUNT[1]}."
        if self.clip is not None and not (isinstance(self.clip, int | float) and self.clip > 0):
            yield f"clip is {self.clip!r}; it must be {POSITIVE[1]}, or None."

    def _sources(self) -> dict[str, Any]:
        test = {} if self.test is None else {"test": self.test}
        return {"train": self.train, "val": self.val, **test}

    @property
    def device(self) -> torch.device:
        return self.place

    @property
    def title(self) -> str:
        return f"{self.name}, {self.steps} steps"

    @property
    def objective_name(self) -> str:
        name = "loss" if self.metric is None else getattr(self.metric, "__name__", "")
        return name if name.isidentifier() and (name == "loss") == (not self.metric) else "metric"

    def randomness(self, seed: int) -> PrivateRandomness:
        owners = list(self._sources().values())
        for path in ("batch_sampler", "sampler", "dataset"):
            owners += [getattr(owner, path, None) for owner in owners]
        found = [getattr(owner, "generator", None) for owner in owners]
        generators = [one for one in found if isinstance(one, torch.Generator)]
        return PrivateRandomness(self.device, seed, generators)

    def new_model(self, seed: int) -> nn.Module:
        with self.randomness(seed).active():
            model = self.model()
        if not isinstance(model, nn.Module):
            raise UserError(f"it returned {type(model).__name__}. Return a torch.nn.Module.")
        # `from_pretrained` returns a model in eval mode.
        return (model if model.training else model.train()).to(self.device)

    def new_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        return self.optimizer(groups)

    def _passes(self, part: str) -> Iterator[Iterator[Any]]:
        source = self._sources().get(part, self.val)
        if isinstance(source, DataLoader):  # persistent workers would keep an earlier seed
            source = copy.copy(source)
            source._iterator = None
        while True:
            batches = iter(source if isinstance(source, Iterable) else source())
            if (first := next(batches, None)) is None:
                raise UserError(
                    f"Task's {part} yields no batches. It must do so each time that it is read: "
                    "check its data, and `drop_last`."
                )
            yield (to_device(batch, self.device) for batch in itertools.chain([first], batches))

    def batches(self, seed: int) -> Iterator[Any]:
        """Read them with the run's `randomness` active."""
        return itertools.chain.from_iterable(self._passes("train"))

    def batch_loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss(model, batch)

    def held_out(self, part: str) -> Iterator[Any]:
        sized = _length(self._sources().get(part, self.val)) is not None
        return itertools.islice(next(self._passes(part)), None if sized else STREAM_BATCHES)

    def score(self, model: nn.Module, part: str) -> Score:
        """Batches count by their size. A loss that draws noise gets the same noise every time."""
        outputs, losses, metrics, sizes = list[Tensor](), [], [], []

        def keep_first(module: nn.Module, inputs: Any, result: Any) -> None:
            if not outputs and (found := _first_tensor(result)) is not None:
                outputs.append(found.flatten(0, -2)[:256] if found.dim() > 1 else found[None])

        hook = model.register_forward_hook(keep_first)
        with hook, evaluating(model), self.randomness(0).active():
            for batch in self.held_out(part):
                losses.append(self.loss(model, batch).reshape(()).double())
                if self.metric is not None:
                    metrics.append(
                        float(torch.as_tensor(self.metric(model, batch)).double().mean())
                    )
                sizes.append(1 if (first := _first_tensor(batch)) is None else len(first))
        mean = torch.stack(losses).cpu() @ torch.tensor(sizes).double() / sum(sizes)
        metric = statistics.fmean(metrics, sizes) if metrics else None
        outputs = outputs or [torch.zeros(1, 1, device=self.device)]
        return Score(float(mean), None, outputs, metric)

    def content(self, seed: int) -> Iterator[Any]:
        yield self.steps, self.clip
        with self.randomness(seed + 1).active():
            yield from itertools.islice(self.batches(seed), self.steps)
            for part in ("val", "test"):
                yield from self.held_out(part)
