"""Turns the groups that Hugging Face's Trainer has chosen into Pilot's, or into roles."""

import glob
import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.pilot import Pilot
from lrpilot.watch.probe import role_of
from lrpilot.watch.roles import param_groups


class _Whole(nn.Module):
    """The model, and what learns beside it. Patterns match as if `module.` were not in a name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _holder(trainer: Any, weights: list[Tensor]) -> nn.Module:
    """A module with all these weights. A subclass may keep some elsewhere, as in its loss."""
    if not (missing := set(weights) - set(trainer.model.parameters())):
        return trainer.model
    whole = _Whole(trainer.model)
    for attribute, value in vars(trainer).items():
        for key, holder in value.items() if isinstance(value, dict) else [("", value)]:
            if not isinstance(holder, nn.Module):
                continue
            for name, part in holder.named_modules(prefix=f"{attribute}.{key}".rstrip(".")):
                if (own := set(part.parameters())) & missing and own.isdisjoint(whole.parameters()):
                    whole.add_module(name.replace(".", "_"), part)
    if missing := missing - set(whole.parameters()):
        whole.others = nn.ParameterList(weight for weight in weights if weight in missing)
    return whole


def pilot_like(trainer: Any, options: dict[str, Any]) -> Pilot:
    """With the weights and settings of the Trainer's optimizer. Its length is told later."""
    homes = {w: group for group in trainer.optimizer.param_groups for w in group["params"]}
    model = _holder(trainer, list(homes))
    names = {weight: name for name, weight in model.named_parameters()}
    most = max((group["lr"] for group in homes.values()), default=0)
    shares = {weight: home["lr"] / most if most else 1 for weight, home in homes.items()}
    shares = {weight: 0 for weight in names if weight.requires_grad} | shares
    scales = {glob.escape(names[weight]): share for weight, share in shares.items() if share != 1}
    if scales and isinstance(given := options.get("lr_scale") or {}, dict):
        others = {name: share for name, share in scales.items() if name not in given}
        options = options | {"lr_scale": others | given}  # the last match counts

    decays = {weight: home.get("weight_decay", 0.0) for weight, home in homes.items()}
    default = trainer.args.__dataclass_fields__["weight_decay"].default
    chosen = trainer.args.weight_decay != default or set(decays.values()) - {0, default}
    options = {**options, "total_steps": None}
    if "weight_decay" in options or not chosen:
        return Pilot(model, **options)
    decay = max(decays.values())
    pilot = Pilot(model, weight_decay=decay, **options)
    lowered = []
    for group in pilot.param_groups:
        own = {names[weight]: decays[weight] for weight in group["params"] if weight in decays}
        if_thawed = 0.0 if role_of(group) in VECTOR_ROLES else decay
        group["weight_decay"] = min(own.values(), default=if_thawed)
        lowered += [name for name in own if own[name] > group["weight_decay"]]
    if lowered:
        warnings.warn(
            f"Pilot has one weight decay for each role, and takes the lowest that the Trainer "
            f"gives its weights. That lowers it for {len(lowered)} tensors, such as {lowered[0]}. "
            "To give those another role, pass pilot_options={'roles': ...}.",
            stacklevel=2,
        )
    return pilot


def split_by_role(optimizer: Optimizer, model: nn.Module) -> None:
    """Each part keeps its group's settings, so the Trainer's choice of weight decay stays."""
    groups = optimizer.param_groups
    if any(role_of(group) or "param_names" in group for group in groups):
        return
    home = {id(tensor): i for i, group in enumerate(groups) for tensor in group["params"]}
    parts: dict[tuple[str | None, int], list[Tensor]] = {}
    for by_role in param_groups(model):
        for tensor in by_role["params"]:
            if id(tensor) in home:
                parts.setdefault((by_role["role"], home.pop(id(tensor))), []).append(tensor)
    if not home:  # else it holds tensors that are not the model's, and is left as it is
        groups[:] = [
            groups[i] | {"params": part, "role": role} for (role, i), part in parts.items()
        ]
