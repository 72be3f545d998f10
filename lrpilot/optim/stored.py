"""Pilot's state, to and from a file.

torch.distributed.checkpoint loads only into the keys that a new optimizer has, and takes nested
containers apart. So each weight has the same few keys in every run, and all the rest is one tensor
of bytes, in `param_groups[0]["pilot"][0]["bytes"]`.
"""

import dataclasses
import inspect
import io
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.optim import setup
from lrpilot.optim.shards import is_sharded, whole
from lrpilot.optim.step import WhitenedAdamW
from lrpilot.optim.whitening import LEAST_LENGTH

FORMAT = 3
# The stored keys of `Run`, in the order of its fields.
_RUN = """trained typical steps most_norm uses whiteners decayed constrained statistics on_trial age
    classifies rounding"""
_OF_A_GROUP = ("fixed", "scale")  # which the groups of format 1 lack

Stored = dict[str, Any]


def save(optimizer: WhitenedAdamW, more: Stored, best: dict[str, Any] | None) -> Stored:
    """`more` is stored as it is. `best` is a copy of the model's `state_dict`, if one is kept."""
    state, model_keys = Optimizer.state_dict(optimizer), _keys_of_shards(optimizer)
    names = setup.names_of(optimizer._model)
    entries, apart = optimizer._entries(), {}
    for i, own in state["state"].items():
        own = state["state"][i] = dict(own)
        if own and is_sharded(weight := entries[i].weight):  # shards cannot go into the bytes
            own.pop("remainder", None)  # under half of the weight's last bit
            if "start" not in own:
                own["start"] = own["average"].bfloat16().clone()
            if best is not None:
                kept = best.get(model_keys.get(id(weight), ""))
                own["best"] = weight.detach().clone() if kept is None else kept  # a load fills it
        else:
            apart[i] = {key: own.pop(key) for key in ("start", "remainder") if key in own}
    fields = dataclasses.fields(run := optimizer._run)
    stored = {key: getattr(run, each.name) for key, each in zip(_RUN.split(), fields, strict=True)}
    stored["whiteners"] = {
        i: setup.whole_of(x, entries[i].weight) for i, x in run.whiteners.items()
    }
    shared = more | {
        "format": FORMAT,
        "run": stored,
        "apart": apart,
        "has_start": [i for i, _, w in entries if "start" in optimizer.state.get(w, ())],
        "best_weights": {
            key: value for key, value in (best or {}).items() if not is_sharded(value)
        },
        "groups": [[names.get(id(w)) for w in group["params"]] for group in optimizer.param_groups],
        "settings": [{k: g.pop(k) for k in _OF_A_GROUP if k in g} for g in state["param_groups"]],
    }
    torch.save(shared, buffer := io.BytesIO())
    # A load with full_state_dict=True wants all of an optimizer's tensors on one device.
    device = entries[0].weight.device if optimizer._sharded or not run.steps else "cpu"
    content = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).to(device, copy=True)
    state["param_groups"][0]["pilot"] = ({"bytes": content},)
    if not run.steps:
        _make_room_for_format_1(state["param_groups"])
    return state


def _make_room_for_format_1(groups: list[Stored]) -> None:
    """A load with `full_state_dict=True` first asks for our state, and fails on a key it lacks."""
    frame, loaders = inspect.currentframe(), ("set_optimizer_state_dict", "set_state_dict")
    while frame is not None and frame.f_code.co_name not in loaders:
        frame = frame.f_back
    coming = ((frame and frame.f_locals.get("optim_state_dict")) or {}).get("param_groups")
    if coming and "steering" in coming[0].get("pilot", [{}])[0]:
        from torch.utils._pytree import tree_map

        blank = tree_map(lambda _: torch.zeros(()), coming)
        groups[0]["pilot"][0].update(blank[0]["pilot"][0])
        groups[:] = [old | own for old, own in zip(blank, groups, strict=False)]


def _keys_of_shards(optimizer: WhitenedAdamW) -> dict[int, str]:
    """In the model's `state_dict`. Asking for that also makes FSDP2 put its shards back."""
    tensors = optimizer._model.state_dict(keep_vars=True) if optimizer._sharded else {}
    return {id(tensor): key for key, tensor in tensors.items()}


def load(optimizer: WhitenedAdamW, state: Stored, format_1_groups: list[list[str]]) -> Stored:
    """Returns the `more` that was saved, with the "best_weights" if they have all come back."""
    first, *others = state["param_groups"]
    if "pilot" not in first:
        raise UserError(
            "This is not the state of a Pilot. To go on from another optimizer's run, load the "
            "model alone."
        )
    groups = [{key: first[key] for key in first if key != "pilot"}, *others]
    shared = _unpacked(first["pilot"], any(own and own["step"] for own in state["state"].values()))
    keys, model_keys = [k for group in groups for k in group["params"]], _keys_of_shards(optimizer)
    if all(isinstance(key, int) for key in keys):  # else torch has matched them by name
        _regroup(optimizer, shared.get("groups", format_1_groups))
    Optimizer.load_state_dict(optimizer, state | {"state": {}, "param_groups": groups})
    states = {i: state["state"][key] for i, key in enumerate(keys) if state["state"].get(key)}
    if "format" not in shared:
        shared, states = _from_format_1(optimizer, shared, states)
    for group, settings in zip(optimizer.param_groups, shared["settings"], strict=False):
        group.update(settings)

    entries, best = optimizer._entries(), {}
    for i, saved in states.items():
        saved, weight = saved | shared["apart"].get(i, {}), entries[i].weight
        optimizer.state[weight] = _own_state(saved, weight, i in shared["has_start"])
        if is_sharded(weight) and id(weight) in model_keys and (shared["best"] or {}).get("step"):
            best[model_keys[id(weight)]] = _best_shard(saved.get("best"), weight)
    stored = shared["run"] if shared.get("format") == FORMAT else _from_format_2(shared["run"])
    run = setup.Run()
    for key, each in zip(_RUN.split(), dataclasses.fields(run), strict=True):
        setattr(run, each.name, stored.get(key, getattr(run, each.name)))
    run.whiteners = {i: setup.own_part(x, entries[i].weight) for i, x in run.whiteners.items()}
    device = entries[0].weight.device  # so that the next step need not wait for a copy
    run.most_norm, run.statistics = (
        x if x is None else x.to(device) for x in (run.most_norm, run.statistics)
    )
    optimizer._run, optimizer._layout = run, None
    complete = not any(whole(shard.sum()).isnan() for shard in best.values())
    return shared | {"best_weights": shared["best_weights"] | best if complete else {}}


def _best_shard(saved: Any, weight: Any) -> Tensor:
    """NaN if it is lost. Without `keep_best`, a load brings it whole to rank 0, or not at all."""
    from torch.distributed.tensor import distribute_tensor

    if is_sharded(saved):
        return saved.clone()
    values = torch.full(weight.shape, torch.nan) if saved is None else saved.clone()
    return distribute_tensor(values.to(weight.dtype), weight.device_mesh, weight.placements)


def _unpacked(stored: Any, stepped: bool) -> Stored:
    """`stepped` says whether the weights' states have taken a step.

    Format 1 was a nested dict in the place of the bytes. A load with `full_state_dict=True` mixes
    it with the new optimizer's bytes, and `broadcast_from_rank0` gives it to that rank alone.
    """
    shared = dict(stored[0])
    mixed = "bytes" in shared and "steering" in shared
    if "steering" not in shared:
        content = io.BytesIO(shared["bytes"].cpu().numpy().tobytes())
        shared = torch.load(content, map_location="cpu", weights_only=True)
        mixed = not shared["run"]["steps"]
    if mixed and stepped and dist.is_available() and dist.is_initialized():
        torch.save(shared, buffer := io.BytesIO())
        dist.broadcast_object_list(box := [buffer.getvalue()])
        shared = torch.load(io.BytesIO(box[0]), map_location="cpu", weights_only=True)
    if shared.get("format", 1) > FORMAT:
        raise UserError(f"Pilot's state has the newer format {shared['format']}. Upgrade lrpilot.")
    return shared


def _regroup(optimizer: WhitenedAdamW, saved: list[list[str]]) -> None:
    """Take on a stored run's groups, which depend on its options and on what was frozen."""
    held = {id(entry.weight) for entry in optimizer._entries()}
    weights = {name: w for name, w in optimizer._model.named_parameters() if id(w) in held}
    if len(weights) == len(held) and {name for some in saved for name in some} == set(weights):
        optimizer.param_groups[:] = [{"params": [weights[n] for n in some]} for some in saved]


def _own_state(saved: Stored, weight: Tensor, has_start: bool) -> dict[str, Tensor]:
    """Copies, laid out as the weight is."""
    if saved["average"].shape != weight.shape:
        raise UserError(
            f"The saved Pilot has a weight of shape {list(saved['average'].shape)} where this one "
            f"has {list(weight.shape)}. Build it on the same model, with the same roles."
        )
    state = {"step": saved["step"].to(weight.device, torch.float32, copy=True)}
    state |= {"remainder": setup.zeros_for(weight)} if weight.dtype == torch.bfloat16 else {}
    for key in saved.keys() - {"step", "best"} - (set() if has_start else {"start"}):
        dtype = torch.bfloat16 if key == "start" else weight.dtype
        state[key] = setup.zeros_for(weight, dtype).copy_(saved[key])
    return state


def _from_format_2(run: Stored) -> Stored:
    """Its bases were orthonormal, the right one came first, and each had its own age."""

    def side(old: Stored) -> list[Tensor]:
        lengths = (-old["change"].cpu()).clamp(min=LEAST_LENGTH**2).sqrt()[None]
        return [old["basis"].cpu() * lengths, old["sketch"].cpu() * lengths, lengths]

    whiteners, usual = run["whiteners"], run.get("usual_norm")
    return run | {
        "whiteners": {i: [s and side(s) for s in x["sides"][::-1]] for i, x in whiteners.items()},
        "age": min((each["age"] for each in whiteners.values()), default=0),
        "most_norm": setup.SPIKE * usual if usual else None,
    }


def _from_format_1(optimizer: WhitenedAdamW, shared: Stored, states: Any) -> tuple[Stored, Any]:
    """Its runs ended on their best weights, and its "average" was that of the weights.

    A load with `full_state_dict=True` turns its keys into text, and loses its empty containers.
    """

    def by_position(stored: dict[Any, Any] | None) -> dict[int, Any]:
        return {int(key): value for key, value in (stored or {}).items()}

    old, apart, model = shared["run"] or {}, by_position(shared.get("apart")), optimizer._model
    entries, names, keeper = optimizer._entries(), setup.names_of(model), old.get("keeper", {})
    states = {
        i: own | apart.get(i, {}) | {"average": torch.zeros_like(own["average"])}
        for i, own in states.items()
    }
    kept = [i for i, own in states.items() if "best" in own and not is_sharded(entries[i].weight)]
    best = {names.get(id(entries[i].weight)): states[i]["best"] for i in kept}
    buffers = [n for n, _ in model.named_buffers() if n.endswith(("running_mean", "running_var"))]
    for i, copies in by_position(old.get("statistics")).items():
        best |= {buffers[i]: copies["best"]} if "best" in copies else {}
    run = {
        key: old[key] for key in ("trained", "typical", "steps", "usual_norm", "uses") if key in old
    }
    run |= {
        "whiteners": by_position(old.get("whiteners")),
        "decayed": setup.decayed(entries, model),
    }
    record = {"step": keeper.get("best_at", 0), "loss": keeper.get("best_loss", torch.inf)}
    record |= {key: keeper[key] for key in ("misses", "validated_at") if key in keeper}
    return {
        "run": run,
        "apart": {},
        "has_start": [i for i, g, w in entries if old.get("trained") and setup.is_matrix(g, w)],
        "best_weights": {name: value.clone() for name, value in best.items()},
        "settings": [],
        "best": record,
        "steering": shared["steering"],
    }, states
