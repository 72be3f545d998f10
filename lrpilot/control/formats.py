"""The migrations of checkpoints and schedulers' states. Formats 1 to 3 stored by position.

The lists here record those formats, and so never follow the present tables.
"""

import math
from typing import Any

FORMAT = 4  # of checkpoints
STATE_FORMAT = 5  # of schedulers' states
_ROLES = ["input", "early", "middle", "late", "output", "gain", "bias"]
_ACTIONS = ["level_step", "level_offset", *_ROLES, "momentum"]
# Format 1 has the first 29, and later controllers of the level have the first 31.
_FEATURES = """
    progress decision_share log_run_length log_window last_action adaptive_optimizer
    loss_over_first loss_change loss_over_best loss_trend loss_noise loss_peak
    step_over_weight step_over_weight_pooled step_over_weight_output step_effect_on_loss
    step_over_rate step_along_gradient slope_cosine slope_cosine_output slope_over_loss turn_cosine
    outward_cosine straightness distance_from_start weight_growth gradient_over_first
    gradient_change live_share kernel_share log_matrices
    constant tilt bow own_momentum has_roles
    input_step input_slope early_step early_slope middle_step middle_slope late_step late_slope
    output_step output_slope gain_step gain_slope bias_step bias_slope
    weight_tails zero_start_share log_matrix_size touched_share lasting_share gradient_agreement
    step_over_gradient reach has_validation validation_over_best validation_gap
""".split()  # noqa: SIM905
_KINDS = {"LevelRule": "level", "DirectRule": "direct"}  # before format 3

Stored = dict[str, Any]


def _actor(spec: Stored, has_names: bool) -> Stored:
    if not has_names or "features" in spec:
        return spec
    names = {"features": _FEATURES[: spec["observations"]], "controls": _ACTIONS[: spec["actions"]]}
    return spec | names


def upgraded_checkpoint(state: Stored) -> Stored:
    """Its `format` stays that of the file. Upgrading twice changes nothing."""
    actor = _actor(state["actor"], state["settings"].get("env") == "LRPilot-v0")
    settings = {"controls": "level"} | state["settings"]  # formats 1 and 2 knew no other
    return state | {"actor": actor, "settings": settings}


def upgraded_run(state: Stored) -> Stored:
    """A scheduler's state, unpacked."""
    if state["format"] < 4:
        state = _named(state)
    return _in_sections(state) if state["format"] < 5 else state


def _in_sections(state: Stored) -> Stored:
    """Format 4 stored the live objects. The guards that measure steps start anew."""
    rule, history = state["rule"], state.get("history", [])
    plan, brake = rule.get("timetable", {}), state.get("brake") or {}
    schedule = rule | plan | {"quick_start": plan.get("prompt", False)}
    if rule["kind"] == "direct":
        schedule["previous_level"] = rule["level"]
    if rule.get("decay_unit"):  # the weight decay holds until the next decision
        steps, length = rule.get("steps_per_epoch"), rule["total_steps"] - plan.get("waited", 0)
        passes = min(length / (steps or math.inf), 200)
        usual = max(1.2 * max(0.0, 1 - 1 / max(passes, 1.0)) / max(steps or 0, 10), 1e-3)
        schedule["decay_share"] = usual * max(steps or length / 20, 10) / 1.2
    controller = {
        "run": state,
        "schedule": schedule,
        "traits": rule | {"momentum": rule.get("own_momentum")},
        "band": {"probing": (state.get("gauge") or {}).get("probing", False)},
        "alarm": state["alarm"],
        "validation": rule.get("validation", {}) | brake | {"values": state.get("validations", [])},
        "predictions": rule,
        "actions": state["action_names"],
    } | {key: rule.get(key) for key in ("loss", "motion", "by_role", "weights")}
    controller["validation"]["brakes"] = int(brake.get("ceiling", math.inf) < math.inf)
    if rule["kind"] != "all":
        controller["band"] = None
    # A validation was kept with the event before it, so the next event's step is the nearest known.
    ends = [entry["step"] for entry in history[1:]] + [state["last_epoch"]]
    pairs = zip(ends, (entry.get("next_val_loss") for entry in history), strict=False)
    return state | {
        "format": 5,
        "controller": controller,
        "queued_rows": [[loss, 1, *[0] * 5] for loss in state.get("queued_losses", [])],
        "validated": [[step, loss] for step, loss in pairs if loss is not None],
    }


def _named(state: Stored) -> Stored:
    rule = state["rule"] | {"kind": _KINDS.get(state["rule"]["kind"], state["rule"]["kind"])}
    for key in {"offsets", "previous_offsets"} & set(rule):
        rule[key] = dict(zip(_ACTIONS[1:], rule[key], strict=True))
    if "first_plan" not in state:  # before a plan could change
        state = state | {"first_plan": [rule["total_steps"], False, rule.get("max_lr", math.inf)]}
    upgraded = {"rule": rule, "actor": _actor(state["actor"], rule["kind"] != "direct")}
    return {"action_names": _ACTIONS} | state | upgraded | {"format": 4}
