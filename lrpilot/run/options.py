"""The trainer's own flags. Each field is a flag, its help and its check."""

import math
from dataclasses import dataclass
from typing import Any

from lrpilot.control.controls import CONTROLS
from lrpilot.envs import PILOT
from lrpilot.fields import COUNT, FRACTION, NOT_NEGATIVE, POSITIVE, SECONDS, WHOLE, option, up_to

DEFAULT_SECONDS = 290.0
# With a target: the training's budget where none is given, and the verdict's.
TARGET_RUNS, FEWEST_EPISODES, VERDICT_RUNS = 3.0, 32, 6
EXPLORED = tuple({part: None for control in CONTROLS.values() for part in control.noise})
HIDDEN = "<hidden>"  # in a record, for a value of --env-kwargs
_SWITCH: dict[str, Any] = {"action": "store_true"}


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """Processes and budgets (budgets count from the start of this command)"""

    env: str = option(PILOT, "a Gymnasium id, or module:id for one of your own")
    target: Any = option(
        None,
        "module:function that returns the lrpilot.Task that you really want. It is never trained "
        "on, and the verdict is played on it",
        type=str,
    )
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
        f"(default: {DEFAULT_SECONDS:.0f} if there is neither a budget nor a target)",
        SECONDS,
    )
    max_episodes: int | None = option(None, "episodes to train (default: no limit)", COUNT)
    max_target_runs: float | None = option(
        None,
        "train for the CPU seconds of this many runs of the target (default: if no budget is "
        f"given, {TARGET_RUNS:g}, but at least {FEWEST_EPISODES} episodes)",
        POSITIVE,
    )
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
    verdict_runs: int | None = option(
        None,
        "in place of --verdict-seeds: runs that the verdict may spend, on the trained controller "
        f"and its start alone; 0 is none (default: {VERDICT_RUNS} with a target)",
        (lambda value: value in range(0, 20_001, 2), "an even number from 0 to 20000"),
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
    model: str = option(
        "MLP", "the encoder before the LSTM; CONV is 2-D for images", choices=("MLP", "CONV")
    )
    hidden_size: int = option(64, "width of the encoder and the LSTM", up_to(2048))
    memory: bool = option(True, "off clears the LSTM at each decision, to see what memory gives")
    seed: int = option(1, "seeds the weights, the episodes and the noise", WHOLE)
    num_envs: int = option(
        None,
        "environments a worker (default: 1, or by the card on a GPU; 16 for PPO on other ids)",
        up_to(4096),
    )
    group_size: int = option(
        None,
        "LRPilot-v0: whole episodes of one seed that are compared in an update; 1 uses --num-steps "
        "(default: --num-envs if above 1, else 2 with all controls and 4 without)",
        up_to(4096),
    )
    explore: tuple[str, ...] = option(
        EXPLORED,
        "with all controls: what the noise moves, and so what is learned",
        (lambda names: set(names) <= set(EXPLORED), "among " + ", ".join(EXPLORED)),
        nargs="+",
    )
    num_steps: int = option(None, "steps in a rollout (default: whole episodes / 32)", up_to(10**6))
    lr: float = option(
        None,
        "the controller's rate (default: 1e-3; 1e-4 when fine-tuning or with all controls)",
        POSITIVE,
    )
    curve_lr: float = option(
        0.07, "with all controls: the first rate of the actor's shapes over time", NOT_NEGATIVE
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
        "(default: 0.01 / 0.001; 0.5 with all controls)",
        NOT_NEGATIVE,
    )
    value_coef: float = option(0.5, "weight of the value loss", NOT_NEGATIVE)
    rew_clip: float = option(0.0, "learn from rewards clipped to +/- this; 0 is off", NOT_NEGATIVE)
    max_grad_norm: float = option(
        None,
        "clip gradients to this norm; 0 is off (default: 0.5; 0 with all controls)",
        NOT_NEGATIVE,
    )
    optimizer: str = option("Adam", "the controller's optimizer", choices=("Adam", "RMSprop"))
    shared_optimizer: bool = option(True, "one optimizer state for all workers, or one each")
    amsgrad: bool = option(False, "Adam's AMSGrad variant")
    betas: tuple[float, float] = option(
        None,
        "Adam's betas (default: 0.9 0.999; 0.3 0.99 with all controls)",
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


@dataclass(frozen=True, kw_only=True)
class OtherEnvs:
    """Environments other than lrpilot's own"""

    env_kwargs: tuple[str, ...] | None = option(
        None,
        "keywords of gymnasium.make; a value is a Python literal, or else text",
        (
            lambda pairs: all(
                p.partition("=")[0].isidentifier() and "=" in p and HIDDEN not in p
                for p in map(str, pairs)
            ),
            f"KEY=VALUE pairs, with the real value in place of {HIDDEN}",
        ),
        nargs="+",
        metavar="KEY=VALUE",
    )
    max_episode_length: int | None = option(
        None, "steps at which an episode is cut off (default: the id's own limit)", COUNT
    )
    stack_frames: int = option(1, "observe this many of the latest observations", up_to(64))
