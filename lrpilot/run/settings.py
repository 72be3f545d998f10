"""The trainer's settings. Each field is a flag, its help and its check."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrpilot.envs import ENV_IDS, PILOT
from lrpilot.envs.options import EnvOptions, TaskOptions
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
)
from lrpilot.run.machine import default_gpu_ids, default_workers

DEFAULT_SECONDS = 270.0
_SWITCH: dict[str, Any] = {"action": "store_true"}


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """Processes and budgets (budgets count from the start of this command)"""

    env: str = option(PILOT, "a Gymnasium id, or module:id for one of your own")
    workers: int = option(None, "training processes (default: as many as fit the machine)", COUNT)
    gpu_ids: tuple[int, ...] = option(
        None,
        "GPUs that the workers take in turn; -1 is the CPU (default: GPU 0 if there is one)",
        nargs="+",
    )
    max_time: float | None = option(
        None,
        f"seconds to train, or inf (default: {DEFAULT_SECONDS:.0f} if no budget is given)",
        SECONDS,
    )
    max_episodes: int | None = option(None, "episodes to train (default: no limit)", COUNT)
    target_score: float | None = option(None, "stop at this test score (default: never)")
    max_restarts: int = option(3, "restarts of one process within an hour before giving up", WHOLE)
    hang_timeout: float = option(900.0, "seconds without a decision before a restart", SECONDS)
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
    hidden_size: int = option(64, "width of the encoder and the LSTM", COUNT)
    seed: int = option(1, "seeds the weights, the episodes and the noise", WHOLE)
    num_envs: int = option(None, "environments a worker (default: 1; for PPO 1 / 16)", COUNT)
    group_size: int = option(
        None,
        "LRPilot-v0: whole episodes of one seed that are compared in an update; 1 uses --num-steps "
        "(default: --num-envs if above 1, else 4)",
        COUNT,
    )
    num_steps: int = option(None, "steps in a rollout (default: whole episodes / 32)", COUNT)
    lr: float = option(
        None, "the controller's rate (default: 1e-3; 1e-4 when fine-tuning)", POSITIVE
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
        "weight of the squared mean of a continuous action (default: 0.01 / 0.001)",
        NOT_NEGATIVE,
    )
    value_coef: float = option(0.5, "weight of the value loss", NOT_NEGATIVE)
    rew_clip: float = option(0.0, "learn from rewards clipped to +/- this; 0 is off", NOT_NEGATIVE)
    max_grad_norm: float = option(0.5, "clip gradients to this norm; 0 is off", NOT_NEGATIVE)
    optimizer: str = option("Adam", "the controller's optimizer", choices=("Adam", "RMSprop"))
    shared_optimizer: bool = option(True, "one optimizer state for all workers, or one each")
    amsgrad: bool = option(False, "Adam's AMSGrad variant")
    betas: tuple[float, float] = option(
        (0.9, 0.999),
        "Adam's betas",
        (lambda pair: len(pair) == 2 and all(0 <= b < 1 for b in pair), "two numbers in [0, 1)"),
        nargs="+",
    )
    opt_eps: float = option(1e-5, "the optimizer's epsilon", POSITIVE)
    ppo_epochs: int = option(4, "PPO: passes over a rollout", COUNT)
    minibatches: int = option(2, "PPO: parts of a pass, each of whole environments", COUNT)
    clip_coef: float = option(0.2, "PPO: clips the policy's ratio and the value's move", POSITIVE)
    test_interval: float = option(
        None, "seconds between tests (default: 60 for our environments, else 5)", SECONDS
    )
    test_episodes: int = option(
        None,
        "fixed-seed episodes a test (default: 8 for mlp, 32 for --family, 2 for other trainees, "
        "20 for other ids)",
        COUNT,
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
        return self.env == PILOT and same_shape and not (self.from_scratch or self.load)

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


def inherited(state: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint passes on. It cannot name code outside the working folder."""
    stored = {key: value for key, value in state["settings"].items() if key in INHERITED}
    for key in ("env", "architecture"):
        module, is_code, _ = str(stored.get(key)).partition(":")
        top = module.split(".")[0]
        local = top.isidentifier() and (
            Path(f"{top}.py").exists() or Path(top, "__init__.py").exists()
        )
        if is_code and key not in given and not local:
            raise UserError(
                f"The checkpoint asks to import {module!r}, which is not in this folder. If you "
                f"trust it, add --{key} {stored[key]}."
            )
    if "num_envs" in given or "num_steps" in given:
        stored.pop("group_size", None)
    return stored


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
    ours, pilot = args.env in ENV_IDS, args.env == PILOT
    gpu_ids = args.gpu_ids or (default_gpu_ids() if ours else (-1,))
    num_envs = args.num_envs or (16 if args.algo == "ppo" and not ours else 1)
    grouped = pilot and args.num_steps is None
    trainee_tests = 32 if args.family else 8 if args.architecture == "mlp" else 2
    return {
        "gpu_ids": gpu_ids,
        "workers": default_workers(gpu_ids),
        "max_time": None if args.max_episodes else DEFAULT_SECONDS,
        "num_envs": num_envs,
        "group_size": (num_envs if num_envs > 1 else 4) if grouped else 1,
        "num_steps": None
        if grouped and args.group_size != 1
        else args.max_steps + 1
        if ours
        else 32,
        "lr": 1e-4 if args.fine_tunes else 1e-3,
        "gamma": 1.0 if pilot else None,  # others: see `discount_for`
        "entropy_coef": 0.0 if pilot else 0.003,
        "effort_coef": 0.01 if pilot else 0.001,
        "test_interval": 60.0 if ours else 5.0,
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
    if args.anneal_lr and not args.max_episodes and args.max_time == float("inf"):
        problems.append("--anneal-lr needs an end; give --max-episodes or a finite --max-time.")
    return problems
