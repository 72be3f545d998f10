"""Evaluates a controller: as the run's test process, or as `python test.py CHECKPOINT`."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from setproctitle import setproctitle
from torch.optim import Optimizer

from environment import create_vector_env, use_device
from lrpilot import checkpoint
from lrpilot.control.actor import Actor
from lrpilot.envs import ENV_IDS
from lrpilot.envs.options import ENV_KEYWORDS, EnvOptions
from lrpilot.errors import UserError, exit_on_user_error, refuse
from lrpilot.fields import COUNT, WHOLE, bad_values, option, take
from lrpilot.flags import FlagParser
from lrpilot.run.machine import gpu_problems
from lrpilot.run.progress import Phase, Reporter
from lrpilot.run.settings import Settings, inherited, resolve
from lrpilot.run.state import snapshot
from model import ActorCritic
from player_util import Agent

# The best checkpoint is chosen on seeds from here up. `test.py` starts from 0, so it sees others.
SELECTION_SEED = 1_000_000
LONGEST_EPISODE = 100_000


def evaluate(
    actor: Actor,
    env: VectorEnv,
    seeds: Sequence[int],
    keep_going: Callable[[], bool] = lambda: True,
) -> dict[str, Any] | None:
    """One episode for each seed, without noise. None if interrupted."""
    records: list[dict[str, float]] = []
    player = Agent(actor, env, on_episode=records.append, keep_going=keep_going)
    for first in range(0, len(seeds), env.num_envs):
        if player.play(seeds[first : first + env.num_envs], LONGEST_EPISODE) is None:
            return None
    means = {key: float(np.mean([r[key] for r in records if key in r])) for key in records[0]}
    rewards = [record["reward"] for record in records]
    summary = {"reward_mean": means.pop("reward"), "reward_std": float(np.std(rewards))}
    return summary | {f"{key}_mean": value for key, value in means.items()} | {"rewards": rewards}


def evaluation_env(args: Settings, episodes: int) -> VectorEnv:
    """Cheap environments run side by side; trainees take turns, to keep memory down."""
    widths = range(1, 2 if args.env in ENV_IDS else 33)
    width = max(n for n in widths if episodes % n == 0)
    return create_vector_env(args.env, args, width, use_device(args.gpu_of(None)), True)


def test(
    args: Settings,
    shared_model: ActorCritic,
    optimizers: Sequence[Optimizer] = (),
    link: Reporter | None = None,
) -> None:
    """Test now and then, and once more at the end. Without a `link`, test once."""
    setproctitle("Test Agent")
    link = link or Reporter.alone(args, Phase.FINAL_TEST)
    board, env = link.board, evaluation_env(args, args.test_episodes)
    seeds = range(SELECTION_SEED, SELECTION_SEED + args.test_episodes)

    def keep_going() -> bool:
        return link.beat() == phase

    due = time.monotonic() + (0 if args.load or args.fine_tunes else args.test_interval)
    while (phase := link.beat()) != Phase.QUIT:
        if phase == Phase.DRAIN or (phase == Phase.RUN and time.monotonic() < due):
            time.sleep(0.05)
            continue
        if board.best_score is None and args.best_path.exists():
            # The test has changed since that one was chosen, so it must earn its score again.
            earlier = checkpoint.load(args.best_path)
            if (result := evaluate(checkpoint.actor_of(earlier), env, seeds, keep_going)) is None:
                continue
            board.best_score = result["reward_mean"]
        # What is scored is what is saved, however far the workers move on meanwhile.
        state = snapshot(args, shared_model, optimizers, board)
        if (result := evaluate(checkpoint.actor_of(state), env, seeds, keep_going)) is None:
            continue
        score, best = result["reward_mean"], board.best_score
        improved = score >= (-float("inf") if best is None else best)
        if improved:
            try:
                checkpoint.save(state | {"best_score": score}, args.best_path)
                board.best_score = score
            except UserError as error:
                improved = False
                link.event(str(error))
        counts = {key: state[key] for key in ("episodes", "updates", "steps")}
        link.send("test", result | counts | {"best": improved})
        if phase == Phase.FINAL_TEST:
            break
        due = time.monotonic() + args.test_interval
    env.close()


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Evaluation"""

    num_episodes: int = option(10, "episodes to play", COUNT)
    seed: int = option(0, "the first episode's seed; the rest count up", WHOLE)
    json: bool = option(False, "print the result as JSON", action="store_true")
    gpu_ids: tuple[int, ...] = option((-1,), "the GPU to use; -1 is the CPU", nargs="+")
    env: str | None = option(None, "the Gymnasium id (default: the checkpoint's)")


def main() -> None:
    parser = FlagParser(
        "Evaluate a checkpoint without noise. The environment is the one that it was trained on, "
        "except for the flags that are given.",
        Evaluation,
        EnvOptions,
    )
    parser.add_positional("checkpoint", "a .dat file that the trainer wrote")
    given, problems = parser.read()
    path = given["checkpoint"]
    own = take(Evaluation, given)
    refuse(problems + bad_values(own) + gpu_problems(own.gpu_ids))
    state = checkpoint.load(path)
    flags = {key: value for key, value in given.items() if key in (*ENV_KEYWORDS, "env")}
    args, problems = resolve(inherited(state, flags) | flags | {"gpu_ids": own.gpu_ids})
    refuse(problems)
    actor, env = checkpoint.actor_of(state), evaluation_env(args, own.num_episodes)
    checkpoint.check_fits(actor.spec, env, path)
    result = evaluate(actor, env, range(own.seed, own.seed + own.num_episodes))
    env.close()
    assert result is not None
    if own.json:
        print(json.dumps({"env": args.env, "episodes": own.num_episodes, **result}))
        return
    print(f"{path}: {args.env}, trained for {state['episodes']} episodes")
    mean, std = result["reward_mean"], result["reward_std"]
    print(f"reward {mean:.4g} +/- {std:.3g} over {own.num_episodes} episodes")
    if "val_loss_mean" in result:
        print(f"final validation loss {result['val_loss_mean']:.4f}")


if __name__ == "__main__":
    exit_on_user_error(main)
