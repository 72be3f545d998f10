"""The trainer's settings. Each field is a flag, its help and its check."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrpilot.control.formulations import ENV_IDS, FORMULATIONS, PILOT
from lrpilot.envs.options import ENV_KEYWORDS, EnvOptions
from lrpilot.errors import UserError
from lrpilot.fields import (
    COUNT,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SECONDS,
    WHOLE,
    failed_checks,
    option,
    up_to,
)
from lrpilot.run.machine import default_gpu_ids, default_num_envs, default_workers
from lrpilot.tasks.options import CLASSIFIER_OPTIONS, TaskOptions
from lrpilot.tasks.user_code import is_local

DEFAULT_SECONDS = 290.0
# Of an episode in a run with no flags, so that a CPU gets through enough of them.
BARE_STEPS = 60
EXPLORED = ("level", "shape", "roles", "momentum")
_SWITCH: dict[str, Any] = {"action": "store_true"}


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """Processes and budgets (budgets count from the start of this command)"""

    env: str = option(PILOT, "a Gymnasium id, or module:id for one of your own")
    workers: int = option(
        None, "training processes (default: as many as fit the machine)", up_to(512)
    )
    gpu_ids: tuple[int, ...] = option(
        None,
        "GPUs that the workers take in turn; -1 is the CPU (default: GPU 0 if there is one)",
        nargs="+",
    )
    max_time: float | None = option(
        None,
        "seconds for the run with its verdict, or inf "
        f"(default: {DEFAULT_SECONDS:.0f} if no budget is given)",
        SECONDS,
    )
    max_episodes: int | None = option(None, "episodes to train (default: no limit)", COUNT)
    target_score: float | None = option(
        None, "stop at this test score (default: never)", (math.isfinite, "a finite number")
    )
    max_restarts: int = option(3, "restarts of one process within an hour before giving up", WHOLE)
    hang_timeout: float = option(900.0, "seconds without a decision before a restart", SECONDS)
    verdict_seeds: int | None = option(
        None,
        "seeds of the closing verdict; 0 is none (default: 3 to 16, as the budget allows)",
        (
            lambda value: value == 0 or (up_to(10_000)[0](value) and value > 1),
            "0, or from 2 to 10000",
        ),
    )
    sync_interval: float = option(0.25, "seconds between merges, under torchrun", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class Files:
    """Files"""

    save_model_dir: str = option("trained_models", "where ENV.dat and ENV.best.dat go")
    log_dir: str = option("logs", "where ENV_log and ENV_metrics.jsonl go")
    load: bool = option(False, "resume ENV.dat; flags that are not given come from it", **_SWITCH)
    load_model_dir: str = option(None, "where to load from (default: --save-model-dir)")
    load_rms_data: bool = option(
        False, "take the observation statistics from ENV.dat and freeze them", **_SWITCH
    )
    from_scratch: bool = option(
        False, f"start {PILOT} from random weights, not from the shipped controller", **_SWITCH
    )
    overwrite: bool = option(False, "replace an earlier run's checkpoints and logs", **_SWITCH)
    save_interval: float = option(30.0, "seconds between saves", SECONDS)
    tensorboard_logger: bool = option(False, "also log to TensorBoard", **_SWITCH)
    wandb: bool = option(False, "also log to Weights & Biases", **_SWITCH)


@dataclass(frozen=True, kw_only=True)
class Learning:
    """The controller and how it learns (a default of "a / b" is for LRPilot-v0 / other ids)"""

    algo: str = option("a3c", "the update rule", choices=("a3c", "ppo"))
    model: str = option("MLP", "the encoder before the LSTM", choices=("MLP", "CONV"))
    hidden_size: int = option(64, "width of the encoder and the LSTM", up_to(2048))
    seed: int = option(1, "seeds the weights, the episodes and the noise", WHOLE)
    num_envs: int = option(
        None,
        "environments a worker (default: 1, or by the card on a GPU; 16 for PPO on other ids)",
        up_to(4096),
    )
    group_size: int = option(
        None,
        "LRPilot-v0: whole episodes of one seed that are compared in an update; 1 uses --num-steps "
        "(default: --num-envs if above 1, else 2 with held noise and 4 with fresh)",
        up_to(4096),
    )
    noise: str = option(
        None,
        "exploration that is held for an episode, or fresh at each decision "
        "(default: held for whole episodes with all controls)",
        choices=("held", "fresh"),
    )
    explore: tuple[str, ...] = option(
        EXPLORED,
        "what held noise moves, and so what is learned",
        (lambda names: set(names) <= set(EXPLORED), "among " + ", ".join(EXPLORED)),
        nargs="+",
    )
    num_steps: int = option(None, "steps in a rollout (default: whole episodes / 32)", up_to(10**6))
    lr: float = option(
        None,
        "the controller's rate (default: 1e-3; 1e-4 when fine-tuning or with held noise)",
        POSITIVE,
    )
    curve_lr: float = option(
        0.07, "with all controls: the first rate of the actor's curves over time", NOT_NEGATIVE
    )
    anneal_lr: bool = option(False, "lower that rate linearly to 0 over the budget")
    gamma: float = option(
        None, "discount (default: 1 / 0.98 for discrete actions, 0.95 for others)", FRACTION
    )
    gae: bool = option(True, "generalised advantage estimation; off is plain discounted returns")
    tau: float = option(0.95, "GAE's lambda", FRACTION)
    entropy_coef: float = option(
        None, "weight of the entropy bonus (default: 0 / 0.003)", NOT_NEGATIVE
    )
    effort_coef: float = option(
        None,
        "weight of the squared mean of a continuous action "
        "(default: 0.01 / 0.001; 0.5 with held noise)",
        NOT_NEGATIVE,
    )
    value_coef: float = option(0.5, "weight of the value loss", NOT_NEGATIVE)
    rew_clip: float = option(0.0, "learn from rewards clipped to +/- this; 0 is off", NOT_NEGATIVE)
    max_grad_norm: float = option(
        None,
        "clip gradients to this norm; 0 is off (default: 0.5; 0 with held noise)",
        NOT_NEGATIVE,
    )
    optimizer: str = option("Adam", "the controller's optimizer", choices=("Adam", "RMSprop"))
    shared_optimizer: bool = option(True, "one optimizer state for all workers, or one each")
    amsgrad: bool = option(False, "Adam's AMSGrad variant")
    betas: tuple[float, float] = option(
        None,
        "Adam's betas (default: 0.9 0.999; 0.3 0.99 with held noise)",
        (lambda pair: len(pair) == 2 and all(0 <= b < 1 for b in pair), "two numbers in [0, 1)"),
        nargs="+",
    )
    opt_eps: float = option(1e-5, "the optimizer's epsilon", POSITIVE)
    ppo_epochs: int = option(4, "PPO: passes over a rollout", up_to(1000))
    minibatches: int = option(2, "PPO: parts of a pass, each of whole environments", COUNT)
    clip_coef: float = option(0.2, "PPO: clips the policy's ratio and the value's move", POSITIVE)
    test_interval: float = option(
        None,
        "seconds between tests (default: 5; for our environments, after 25 "
        "training episodes for each of a test's)",
        SECONDS,
    )
    test_episodes: int = option(
        None,
        "fixed-seed episodes a test (default: 8 for mlp, 32 for --family, 2 for other trainees, "
        "20 for other ids)",
        up_to(100_000),
    )


GROUPS = (Invocation, Files, Learning, TaskOptions, EnvOptions)
# What a checkpoint passes on to a resumed run. Reaching the network is never inherited.
INHERITED = (
    "env",
    *(f.name for f in dataclasses.fields(Learning)),
    *(f.name for f in dataclasses.fields(EnvOptions) if f.name != "download"),
)


@dataclass(frozen=True, kw_only=True)
class Settings(Invocation, Files, Learning, EnvOptions):
    """Make one with `resolve`, which fills in the defaults that depend on the environment."""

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
    if args.val_freq is None and not FORMULATIONS[env_id, "level"].rule.observes_validation:
        keywords["val_freq"] = args.max_steps  # no observation needs it, and the return is the same
    return keywords


_HELD = {
    "group_size": 2,
    "lr": 1e-4,
    "effort_coef": 0.5,
    "max_grad_norm": 0.0,
    "betas": (0.3, 0.99),
}
# Stored settings that a given flag would lose to, or that were only defaults of what it changes.
_DISPLACED = {
    **dict.fromkeys(CLASSIFIER_OPTIONS, ("family",)),
    "dataset": ("family", "task", "label_column", "encoding"),
    "architecture": ("family", "task"),
    "family": ("task", "steps"),
    "task": ("family", "steps"),
    "update_freq": ("family", "steps"),
    "num_envs": ("group_size",),
    "num_steps": ("noise", *_HELD),
    "noise": tuple(_HELD),
    "controls": ("noise", *_HELD),
    "env": ("controls",),
}


def inherited(state: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint passes on. It cannot name code outside the working folder."""
    stored = {key: value for key, value in state["settings"].items() if key in INHERITED}
    for key, value in given.items():
        if value != stored.get(key) or key in (*CLASSIFIER_OPTIONS, "update_freq"):
            for displaced in _DISPLACED.get(key, ()):
                stored.pop(displaced, None)
    for key in ("env", "architecture", "task"):
        module, is_code, _ = str(stored.get(key)).rpartition(":")
        if is_code and key not in given and not is_local(module):
            raise UserError(
                f"The checkpoint asks to import {module!r}, which is not in this folder. If you "
                f"trust it, add --{key} {stored[key]}."
            )
    return stored


def for_new_run(given: dict[str, Any]) -> dict[str, Any]:
    """The command's own choices for a run that resumes nothing."""
    args = resolve(given)[0]
    if args.env != PILOT:
        return given
    chosen: dict[str, Any] = {"controls": "all"}
    if given.get("controls", "all") == "all" and not args.fine_tunes:
        chosen["initial_lr"] = 1e-3  # random weights hold the level still, so start from the usual
    sized = {
        "max_time",
        "max_episodes",
        "family",
        "task",
        "max_steps",
        "update_freq",
        *CLASSIFIER_OPTIONS,
    }
    if not sized & set(given) and max(args.gpu_ids) < 0:
        chosen["steps"] = BARE_STEPS
    return chosen | given


def resolve(given: dict[str, Any]) -> tuple[Settings, list[str]]:
    """Complete settings, and all that is wrong. Bad values give way to defaults."""
    failed = failed_checks(Settings(**given))
    args = Settings(**{key: value for key, value in given.items() if key not in failed})
    defaults = _defaults(args)
    args = dataclasses.replace(
        args, **{k: v for k, v in defaults.items() if getattr(args, k) is None}
    )
    return args, [*failed.values(), *_conflicts(args)]


def _defaults(args: Settings) -> dict[str, Any]:
    kind = FORMULATIONS.get((args.env, "level"))
    gpu_ids = args.gpu_ids or (default_gpu_ids() if kind else (-1,))
    usual = {"entropy_coef": 0.003, "effort_coef": 0.001, "max_grad_norm": 0.5, "group_size": 1}
    chosen: dict[str, Any] = usual | {
        "betas": (0.9, 0.999),
        "lr": 1e-4 if args.fine_tunes else 1e-3,
    }
    chosen |= kind.trainer_defaults if kind else {}
    grouped = chosen["group_size"] > 1 and args.num_steps is None and args.group_size != 1
    chosen["noise"] = args.noise or ("held" if grouped and args.controls == "all" else "fresh")
    chosen |= _HELD if chosen["noise"] == "held" else {}
    num_envs = 16 if args.algo == "ppo" and not kind else 1
    if grouped and min(gpu_ids) >= 0 and not (args.group_size or args.task):
        num_envs = default_num_envs(gpu_ids[0])
    num_envs = args.num_envs or num_envs
    if not grouped:
        chosen |= {"group_size": 1, "num_steps": args.max_steps + 1 if kind else 32}
    elif num_envs > 1:
        chosen["group_size"] = num_envs
    trainee_tests = 32 if args.family else 8 if args.architecture == "mlp" and not args.task else 2
    return chosen | {
        "gpu_ids": gpu_ids,
        "workers": default_workers(gpu_ids),
        "max_time": None if args.max_episodes else DEFAULT_SECONDS,
        "num_envs": num_envs,
        "test_interval": None if kind else 5.0,
        "test_episodes": trainee_tests if kind else 20,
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
    if args.noise == "held" and (args.controls != "all" or args.group_size < 2):
        problems.append("--noise held needs --controls all and a --group-size of 2 or more.")
    if args.env not in ENV_IDS and (args.task or args.controls == "all"):
        problems.append(f"--task and --controls are not for --env {args.env}; leave them out.")
    if args.anneal_lr and not args.max_episodes and args.max_time == float("inf"):
        problems.append("--anneal-lr needs an end; give --max-episodes or a finite --max-time.")
    return problems
