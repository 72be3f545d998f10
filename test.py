"""Evaluates a controller: as the run's test process, or as `python test.py CHECKPOINT`."""

import contextlib
import functools
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import RenderCollection
from setproctitle import setproctitle
from torch.optim import Optimizer

from environment import create_env, create_vector_env
from lrpilot import checkpoint
from lrpilot.control.actor import Actor
from lrpilot.envs import ENV_IDS
from lrpilot.envs.choosing import seeds_in_turn
from lrpilot.envs.options import ENV_KEYWORDS, EnvOptions
from lrpilot.envs.playing import plain_batch
from lrpilot.errors import UserError, exit_on_user_error, refuse
from lrpilot.fields import WHOLE, bad_values, option, take, up_to
from lrpilot.files import refuse_foreign, write_atomically
from lrpilot.flags import FlagParser
from lrpilot.run.inheritance import inherited
from lrpilot.run.journal import score_in_words
from lrpilot.run.machine import gpu_problems, use_device
from lrpilot.run.options import OtherEnvs
from lrpilot.run.progress import Phase, Reporter, SharedProgress
from lrpilot.run.records import OTHER_KEYWORDS, short_path
from lrpilot.run.settings import Settings, resolve
from lrpilot.run.state import snapshot
from lrpilot.run.verdict import judged, play_default
from lrpilot.tasks.options import overruled
from model import ActorCritic
from player_util import Agent

# The best checkpoint is chosen on seeds from here up. `test.py` starts from 0, so it sees others.
SELECTION_SEED = 1_000_000
LONGEST_EPISODE = 100_000
_LONGEST_VIDEO = 3000  # frames, which are held in memory
_FILMED = "Recorded by lrpilot"  # the comment by which a video is known as ours
_EPISODES_A_TEST_EPISODE = 25  # so that by default the workers keep nearly all of the machine


def evaluate(
    actor: Actor,
    env: VectorEnv,
    seeds: Sequence[int],
    keep_going: Callable[[], bool] = lambda: True,
    on_step: Callable[[float], None] = lambda share: None,
) -> dict[str, Any] | None:
    """One episode for each seed, without noise. None if interrupted."""
    records: list[dict[str, float]] = []
    player = Agent(actor, env, on_episode=records.append, keep_going=keep_going, on_step=on_step)
    for first in range(0, len(seeds), env.num_envs):
        if player.play(seeds[first : first + env.num_envs], LONGEST_EPISODE) is None:
            return None
    means = {key: float(np.mean([r[key] for r in records if key in r])) for key in records[0]}
    rewards = [record["reward"] for record in records]
    summary: dict[str, Any] = {
        "reward_mean": means.pop("reward"),
        "reward_std": float(np.std(rewards)),
    }
    for key, plural in (("val_loss", "val_losses"), ("objective", "objectives")):
        if key in means:
            summary[plural] = [None if r.get("diverged") else r[key] for r in records]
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
    reporter: Reporter | None = None,
) -> None:
    """Test now and then, and once more at the end. Without a `reporter`, test once."""
    setproctitle("Test Agent")
    reporter = reporter or Reporter(SharedProgress(args, phase=Phase.FINAL_TEST))
    progress = reporter.progress
    seeds = seeds_in_turn(SELECTION_SEED, args.test_episodes, args.task_count)
    env = functools.cache(lambda: evaluation_env(args, args.test_episodes))

    def score(state: dict[str, Any]) -> dict[str, Any] | None:
        actor = checkpoint.actor_of(state)
        return evaluate(actor, env(), seeds, lambda: reporter.beat() == phase, reporter.decided)

    def now() -> float:
        """In the units of `gap`."""
        return progress.totals()["episodes"] if args.test_interval is None else time.monotonic()

    gap = args.test_interval or _EPISODES_A_TEST_EPISODE * args.test_episodes
    due = now() + gap
    while (phase := reporter.beat()) != Phase.QUIT:
        waits = now() < due or not progress.has_learned
        if phase == Phase.DRAIN or (phase == Phase.RUN and waits):
            time.sleep(0.05)
            continue
        if progress.best_score is None and args.best_path.exists():
            # The test may have changed since that one was chosen, so it earns its score again.
            earlier = checkpoint.load(args.best_path)
            if earlier["settings"]["controls"] == args.controls:
                if (result := score(earlier)) is None:
                    continue
                save_best(earlier, result["reward_mean"], args, reporter)
        # What is scored is what is saved, however far the workers move on meanwhile.
        state = snapshot(args, shared_model, optimizers, progress)
        if (result := score(state)) is None:
            continue
        best = -math.inf if progress.best_score is None else progress.best_score
        improved = result["reward_mean"] >= best and result.get("diverged_mean") != 1
        improved = improved and save_best(state, result["reward_mean"], args, reporter)
        counts = {key: state[key] for key in ("episodes", "updates", "steps")}
        own = {"best": improved, "test_cpu_seconds": time.process_time()}
        reporter.send("test", result | counts | own)
        if phase == Phase.FINAL_TEST:
            env().close()
            break
        due = now() + gap


def save_best(state: dict[str, Any], score: float, args: Settings, reporter: Reporter) -> bool:
    try:
        checkpoint.save(state | {"best_score": score}, args.best_path)
    except UserError as error:
        reporter.event(str(error))
        return False
    reporter.progress.best_score = score
    return True


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Evaluation"""

    num_episodes: int = option(10, "episodes to play", up_to(100_000))
    seed: int = option(0, "the first episode's seed; the rest count up", WHOLE)
    json: bool = option(False, "print the result as JSON", action="store_true")
    gpu_ids: tuple[int, ...] = option((-1,), "the GPU to use; -1 is the CPU", nargs="+")
    env: str | None = option(None, "the Gymnasium id (default: the checkpoint's)")
    video: str | None = option(
        None,
        "also record the first episode in this file",
        (lambda name: name.endswith((".mp4", ".gif")), "an .mp4 or a .gif file"),
        metavar="FILE",
    )


def record(actor: Actor, args: Settings, seed: int, path: Path) -> None:
    if args.env in ENV_IDS:
        raise UserError(f"{args.env} draws no picture. For its rates, use `lrpilot report`.")
    if not (find_spec("imageio") and find_spec("imageio_ffmpeg")):
        raise UserError('--video needs imageio: run pip install ".[video]" in the checkout.')
    refuse_foreign(path, b".*" + _FILMED.encode(), "a video of lrpilot's", "--video")
    import imageio.v3

    with create_env(args.env, args, render_mode="rgb_array") as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError(f"{args.env} has no rgb_array render mode. Leave out --video.")
        filmed, fps = RenderCollection(env), env.metadata.get("render_fps", 30)
        try:
            Agent(actor, SyncVectorEnv([lambda: filmed])).play([seed], _LONGEST_VIDEO)
        except DependencyNotInstalled as error:
            raise UserError(f"{args.env} cannot draw itself: {error}") from error
        frames: Any = filmed.render()
    options = {
        ".gif": {"duration": 1000 / fps, "comment": _FILMED},
        ".mp4": {"fps": fps, "output_params": ["-metadata", f"comment={_FILMED}"]},
    }[path.suffix]
    write_atomically(path, imageio.v3.imwrite("<bytes>", frames, extension=path.suffix, **options))


def checkpoint_first(words: list[str]) -> list[str]:
    """--task would take a checkpoint that follows it for one more task."""
    for i, (before, word) in enumerate(itertools.pairwise(words), 1):
        if ":" in before and not before.startswith("-") and word.endswith(".dat"):
            return [word, *words[:i], *words[i + 1 :]]
    return words


def main() -> None:
    parser = FlagParser(
        "Evaluate a checkpoint without noise. The environment is the one that it was trained on, "
        "except for the flags that are given.",
        Evaluation,
        EnvOptions,
        OtherEnvs,
    )
    parser.add_positional("checkpoint", "a .dat file that the trainer wrote")
    given, problems = parser.read(checkpoint_first(sys.argv[1:]))
    path = given["checkpoint"]
    own = take(Evaluation, given)
    refuse(problems + bad_values(own) + gpu_problems(own.gpu_ids))
    state = checkpoint.load(path)
    if "width" in given:  # there is no target here for it to describe
        state["settings"].pop("stand_in_widths", None)
    flags = {
        key: value for key, value in given.items() if key in (*ENV_KEYWORDS, *OTHER_KEYWORDS, "env")
    }
    args, problems = resolve(inherited(state, flags, Path(path)) | flags | {"gpu_ids": own.gpu_ids})
    refuse(problems)
    actor, env = checkpoint.actor_of(state), evaluation_env(args, own.num_episodes)
    checkpoint.check_fits(actor.spec, env, path)
    if own.video:
        record(actor, args, own.seed, Path(own.video))
    result = evaluate(actor, env, seeds := range(own.seed, own.seed + own.num_episodes))
    env.close()
    assert result is not None
    verdict = None
    if args.env in ENV_IDS:
        with contextlib.closing(plain_batch(use_device(args.gpu_of(None)), args)) as batch:
            plays = [play_default(batch, seed) for seed in seeds]
        scores = {"trained": result["objectives"], "default": [p["objective"] for p in plays]}
        objective = plays[0]["objective_name"], plays[0]["maximize"]
        verdict = judged(scores, *objective, for_pilot=plays[0]["for_pilot"])
        result |= {key: verdict[key] for key in ("default", "against_default", "objective")}
    if own.json:
        print(json.dumps({"env": short_path(args.env), "episodes": own.num_episodes, **result}))
        return
    subject = f"{args.env} ({args.trainee})" if args.env in ENV_IDS else args.env
    print(
        *overruled(flags),
        f"{path}: trained for {state['episodes']} episodes, playing {subject}",
        sep="\n",
    )
    mean, std = result["reward_mean"], result["reward_std"]
    name = "reward" if verdict is None else "score"
    print(f"{name} {mean:.4g} +/- {std:.3g} over {own.num_episodes} episodes")
    if verdict is not None:
        print(score_in_words(args.env, verdict["objective"]))
        print(verdict["message"])


if __name__ == "__main__":
    exit_on_user_error(main)
