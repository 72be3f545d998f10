"""From the flags that were given to the complete settings of a run."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrpilot.envs import ENV_IDS, PILOT
from lrpilot.envs.options import ENV_KEYWORDS, EnvOptions
from lrpilot.fields import failed_checks
from lrpilot.run.machine import default_gpu_ids, default_num_envs, default_workers
from lrpilot.run.options import (
    DEFAULT_SECONDS,
    TARGET_RUNS,
    VERDICT_RUNS,
    Files,
    Invocation,
    Learning,
    OtherEnvs,
)
from lrpilot.run.presets import HELD, preset_for
from lrpilot.tasks.options import CLASSIFIER_OPTIONS, TaskOptions, as_tuple

# Of an episode in a run with no flags, so that a CPU gets through enough of them.
BARE_STEPS = 60
GROUPS = (Invocation, Files, Learning, TaskOptions, EnvOptions, OtherEnvs)


@dataclass(frozen=True, kw_only=True)
class Settings(Invocation, Files, Learning, EnvOptions, OtherEnvs):
    """Make one with `resolve`, which fills in the defaults that depend on the environment."""

    @property
    def learner(self) -> str:
        return preset_for(vars(self)).learner

    def gpu_of(self, rank: int | None) -> int:
        """A worker's GPU, or for None the test process's. Only trainees run on one."""
        index = -1 if rank is None else rank % len(self.gpu_ids)
        return self.gpu_ids[index] if self.env in ENV_IDS else -1

    @property
    def fine_tunes(self) -> bool:
        """Whether the run starts from the shipped controller."""
        same_shape = (self.model, self.hidden_size) == (Learning.model, Learning.hidden_size)
        anew = self.from_scratch or self.load_rms_data
        return self.env == PILOT and same_shape and not (anew or self.load)

    @property
    def for_pilot(self) -> bool:
        return self.trainee_optimizer == "pilot" and self.env == PILOT

    @property
    def trainee(self) -> str:
        if self.task or self.family:
            return ", ".join(map(str, self.tasks)) or "the task family"
        widths = " or ".join(map(str, self.stand_in_widths or as_tuple(self.width)))
        return f"{self.architecture}{f' of width {widths}' * bool(widths)} on {self.dataset}"

    @property
    def task_count(self) -> int:
        return len(self.tasks or self.stand_in_widths or ()) or 1

    @property
    def has_target(self) -> bool:
        return self.env in ENV_IDS and bool(self.target or self.stand_in_widths)

    @property
    def on_target(self) -> "Settings":
        """The same, with the target as the only task. A `target` keeps its own length."""
        own: dict[str, Any] = {"task": self.target, "steps": None} if self.target else {}
        alone: dict[str, Any] = dict.fromkeys(("target", "stand_in_widths", "steps_range"))
        return dataclasses.replace(self, family=False, **alone | own)

    @property
    def target_runs(self) -> float | None:
        """The training's budget, in runs of the target."""
        by_default = self.has_target and not (self.max_time or self.max_episodes)
        return self.max_target_runs or (TARGET_RUNS if by_default else None)

    @property
    def endless(self) -> bool:
        return self.max_time == math.inf and not (self.max_episodes or self.max_target_runs)

    @property
    def name(self) -> str:
        return self.env.rpartition(":")[2].replace("/", "_")

    @property
    def latest_path(self) -> Path:
        return Path(self.save_model_dir, f"{self.name}.dat")

    @property
    def best_path(self) -> Path:
        return Path(self.save_model_dir, f"{self.name}.best.dat")

    @property
    def load_path(self) -> Path:
        return Path(self.load_model_dir or self.save_model_dir, f"{self.name}.dat")

    @property
    def log_path(self) -> Path:
        return Path(self.log_dir, f"{self.name}_log")

    @property
    def metrics_path(self) -> Path:
        return Path(self.log_dir, f"{self.name}_metrics.jsonl")


def env_keywords(env_id: str, args: Settings) -> dict[str, Any]:
    keywords = {name: getattr(args, name) for name in ENV_KEYWORDS}
    if args.val_freq is None and env_id == PILOT:
        keywords["val_freq"] = args.max_steps  # no observation needs it, and the return is the same
    return keywords


def for_new_run(given: dict[str, Any]) -> dict[str, Any]:
    """The command's own choices for a run that resumes nothing."""
    args = resolve(given)[0]
    if args.env != PILOT:
        return given
    chosen: dict[str, Any] = {"controls": "all"}
    if given.get("controls", "all") == "all" and not args.fine_tunes:
        chosen["initial_lr"] = 1e-3  # random weights hold the level still, so start from the usual
    sized = {"max_time", "max_episodes", "family", "task", "max_steps", "update_freq"}
    sized |= {"steps_range", "stand_in_widths", "target"}
    if not given.keys() & {*sized, *CLASSIFIER_OPTIONS} and max(args.gpu_ids) < 0:
        chosen["steps"] = BARE_STEPS
    return chosen | given


def resolve(given: dict[str, Any]) -> tuple[Settings, list[str]]:
    """Complete settings, and all that is wrong. Bad values give way to defaults."""
    failed = failed_checks(Settings(**given))
    args = Settings(**{key: value for key, value in given.items() if key not in failed})
    unset = {key: value for key, value in _defaults(args).items() if getattr(args, key) is None}
    args = dataclasses.replace(args, **unset)
    return args, [*failed.values(), *_conflicts(args)]


def _defaults(args: Settings) -> dict[str, Any]:
    """The learner's preset, and what goes by the machine and by the cost of an episode."""
    preset, ours = preset_for(vars(args)), args.env in ENV_IDS
    gpu_ids = args.gpu_ids or (default_gpu_ids() if ours else (-1,))
    chosen = vars(preset) | ({"lr": HELD.lr} if args.fine_tunes else {})
    if preset.learner == "rollouts":
        chosen["num_envs"] = 16 if args.algo == "ppo" and not ours else 1
        chosen["num_steps"] = args.max_steps + 1 if ours else 32
    else:
        stacks = min(gpu_ids) >= 0 and not (args.group_size or args.task)
        chosen["num_envs"] = count = args.num_envs or (
            default_num_envs(gpu_ids[0]) if stacks else 1
        )
        chosen["group_size"] = count if count > 1 else preset.group_size
    trainee_tests = 32 if args.family else 8 if args.architecture == "mlp" and not args.task else 2
    trainee_tests = math.ceil(trainee_tests / args.task_count) * args.task_count
    return chosen | {
        "gpu_ids": gpu_ids,
        "workers": default_workers(gpu_ids),
        "max_time": None if args.max_episodes or args.has_target else DEFAULT_SECONDS,
        "verdict_runs": VERDICT_RUNS if args.has_target and args.verdict_seeds is None else None,
        "test_interval": None if ours else 5.0,
        "test_episodes": trainee_tests if ours else 20,
    }


def discount_for(args: Settings, discrete: bool) -> float:
    """Continuous control mostly has dense rewards, where a short horizon learns much faster."""
    return (0.98 if discrete else 0.95) if args.gamma is None else args.gamma


def _conflicts(args: Settings) -> list[str]:
    problems = args.conflicts(args.env) if args.env in ENV_IDS else []
    if args.group_size > 1 and args.env != PILOT:
        problems.append(f"--group-size is only for {PILOT}; leave it out.")
    elif args.group_size > 1 and args.group_size % args.num_envs:
        problems.append(f"--group-size is {args.group_size}; it must be a multiple of --num-envs.")
    if args.env not in ENV_IDS and (args.task or args.target or args.controls == "all"):
        problems.append(
            f"--task, --target and --controls are not for --env {args.env}; leave them out."
        )
    if args.max_target_runs and not args.has_target:
        problems.append("--max-target-runs needs a target. Give --target or --stand-in-widths.")
    if args.verdict_runs is not None and args.verdict_seeds is not None:
        problems.append("--verdict-runs and --verdict-seeds both size the verdict. Leave one out.")
    if args.target and args.target in args.tasks and not (args.steps or args.steps_range):
        problems.append(
            f"--target {args.target} is also a --task, and a target is never trained on. Leave "
            "out one of them, or shorten the task by --steps-range."
        )
    if args.env in ENV_IDS and (
        args.env_kwargs or args.max_episode_length or args.stack_frames > 1
    ):
        problems.append(
            "--env-kwargs, --max-episode-length and --stack-frames are for other environments than "
            f"{args.env}, whose options have flags of their own."
        )
    asks_for_pilot = args.trainee_optimizer == "pilot" and not args.task
    if asks_for_pilot and args.env != PILOT:
        problems.append(f"--trainee-optimizer pilot is only for {PILOT}; leave out --env.")
    if args.anneal_lr and args.endless:
        problems.append("--anneal-lr needs an end; give --max-episodes or a finite --max-time.")
    return problems
