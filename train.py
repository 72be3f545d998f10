"""One worker's loop: copy the weights, play, and push gradients into the shared model.

Each learner of `lrpilot.run.presets` is a way to play and an update. The update says what the
actions were worth; `descend` then takes A3C's one step, or PPO's several.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from setproctitle import setproctitle
from torch import Tensor
from torch.optim import Optimizer

from environment import create_vector_env
from lrpilot.rl.held_noise import HeldNoise, in_effect, spreads
from lrpilot.rl.losses import a3c_terms, explained_variance, ppo_terms
from lrpilot.rl.returns import (
    discounted_returns,
    first_steps,
    gae,
    group_advantages,
    leads,
    stretch_advantages,
)
from lrpilot.rl.rollout import Rollout
from lrpilot.rl.trail import Trail
from lrpilot.run.machine import use_device
from lrpilot.run.progress import Reporter, SharedProgress
from lrpilot.run.settings import Settings, discount_for
from model import ActorCritic, Replay
from player_util import Agent
from utils import ensure_shared_grads

_SETTLING_UPDATES, _LEAST_SHARE = 10, 0.1


class Worker(NamedTuple):
    args: Settings
    model: ActorCritic
    shared_model: ActorCritic
    optimizer: Optimizer
    reporter: Reporter
    rng: np.random.Generator


class Learner(NamedTuple):
    play: Callable[[], Rollout | None]
    update: Callable[[Rollout], None]


def train(
    rank: int,
    args: Settings,
    shared_model: ActorCritic,
    optimizer: Optimizer,
    reporter: Reporter | None = None,
) -> None:
    """Train until the budget is spent. Without a `reporter` the worker keeps its own counts."""
    setproctitle(f"Train Agent: {rank}")
    reporter = reporter or Reporter(SharedProgress(args))
    # The counts are part of the seed, so that a resumed or restarted worker meets new episodes.
    rng = np.random.default_rng([args.seed, rank, reporter.progress.totals()["steps"]])
    model, device = copy.deepcopy(shared_model), use_device(args.gpu_of(rank))
    worker = Worker(args, model, shared_model, optimizer, reporter, rng)
    env = create_vector_env(args.env, args, args.num_envs, device, args.group_size > 1)
    player = Agent(
        model.actor, env, rng, reporter.episode, reporter.keep_training, reporter.decided
    )

    with contextlib.closing(env):
        play, update = LEARNERS[args.learner](worker, player)
        while reporter.keep_training():
            model.pull(shared_model)
            rollout = play()
            if rollout is None or not rollout.valid.any():
                continue
            reporter.count("steps", int(rollout.valid.sum()))
            if args.rew_clip:
                rollout.rewards.clamp_(-args.rew_clip, args.rew_clip)
            set_rates(args, optimizer, reporter.progress)
            update(rollout)
            observations = player.take_observations()
            if not args.load_rms_data:
                shared_model.actor.normaliser.update(reporter.slot, observations)
    reporter.flush()


def set_rates(args: Settings, optimizer: Optimizer, progress: SharedProgress) -> None:
    """The shapes' steps shrink, so that they average more episodes, whenever the run may end."""
    settling = (1 + progress.totals()["updates"] / _SETTLING_UPDATES) ** -0.75
    rates = (args.lr, args.curve_lr * max(settling, _LEAST_SHARE))
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = rate * (1 - progress.share_used if args.anneal_lr else 1)


def start_rollouts(worker: Worker, player: Agent) -> Learner:
    player.reset(worker.rng.integers(2**62, size=worker.args.num_envs).tolist())
    play = functools.partial(player.collect, worker.args.num_steps)
    return Learner(play, functools.partial(update_on_rollout, worker))


def update_on_rollout(worker: Worker, rollout: Rollout) -> None:
    """Some steps of any episodes, against the critic, whose unit is the returns' spread."""
    args, model, ends = worker.args, worker.model, (rollout.terminated, rollout.truncated)
    replay, rewards = model(rollout), rollout.rewards
    mean, std = (moment.item() for moment in model.returns.moments())
    values, gamma = mean + std * replay.values.detach(), discount_for(args, model.actor.discrete)
    if args.gae:
        returns = values[:-1] + gae(rewards, values, *ends, gamma, args.tau)
    else:
        returns = discounted_returns(rewards, values, *ends, gamma)
    advantages = (returns - values[:-1]) / std
    descend(worker, rollout, replay, model, advantages, replay.values[:-1].detach() + advantages)
    worker.shared_model.returns.update(worker.reporter.slot, returns[rollout.valid, None].numpy())


def start_groups(worker: Worker, player: Agent) -> Learner:
    args, rng = worker.args, worker.rng
    return Learner(
        lambda: player.play_group(int(rng.integers(2**62)), args.group_size, args.max_steps),
        functools.partial(update_on_group, worker),
    )


def update_on_group(worker: Worker, rollout: Rollout) -> None:
    """Whole episodes of one seed, each decision against the group's and the critic."""
    args, replay = worker.args, worker.model(rollout)
    values, tau = replay.values.detach(), args.tau if args.gae else 1.0
    advantages = group_advantages(rollout.rewards, values, rollout.valid, args.gamma, tau)
    descend(worker, rollout, replay, worker.model, advantages, values[:-1] + advantages)


def start_held(worker: Worker, player: Agent) -> Learner:
    args, std = worker.args, spreads(worker.args.explore)
    player.held = held = HeldNoise(std, worker.rng, args.stretches)
    # Adam would move the shapes that are not explored at full speed, blind to the reward. The
    # level's step compounds, so it is left to the LSTM, which sees where the level stands.
    learned = std > 0
    learned[:, 0] = False
    weights: Any = worker.model.actor.shape_weights
    weights.register_hook(lambda gradient: gradient * learned)
    update = functools.partial(update_on_held, worker, held, Trail(worker.model, args.workers))
    return start_groups(worker, player)._replace(update=update)


def update_on_held(worker: Worker, held: HeldNoise, trail: Trail, rollout: Rollout) -> None:
    """Whole episodes of one seed. Each stretch is one choice of noise, against the group's."""
    args, model, valid = worker.args, worker.model, rollout.valid
    again = functools.partial(replay_held, model, held)
    replay, stretch = again(rollout), held.stretch(model.actor.shapes(rollout.inputs[:-1]))
    values, tau = replay.values.detach(), args.tau if args.gae else 1.0
    advantages, weights = stretch_advantages(
        rollout.rewards, values, valid, stretch, args.gamma, tau
    )
    with torch.no_grad():
        log_ratios = replay.log_probs - replay_held(trail.model, held, rollout).log_probs
        log_ratios = (log_ratios * weights * valid).sum(0) / valid.sum(0).float().mean()
    shown = {"gain_rate": trail.gain_rate((rollout.rewards * valid).sum(0), log_ratios)}
    trail.follow(model)
    targets = values[:-1] + advantages
    descend(worker, rollout, replay, again, advantages * weights, targets, shown, whole_group=True)


LEARNERS = {"rollouts": start_rollouts, "groups": start_groups, "held": start_held}


def replay_held(model: ActorCritic, held: HeldNoise, rollout: Rollout) -> Replay:
    """Each step carries its stretch's one choice, and the value at that stretch's start.

    The critic also sees what the actor cannot: the episode's lead over its group.
    """
    (outputs, replay), valid = model.unroll(rollout), rollout.valid
    shapes = model.actor.shapes(rollout.inputs)
    shifts = (rollout.choices - outputs) * in_effect(rollout.inputs[:-1], valid)
    values = replay.values + leads(rollout.rewards, valid) * (shapes @ model.lead_weights)
    return Replay(
        held.log_probs(shapes[:-1], shifts, valid),
        entropy=torch.zeros_like(replay.entropy),
        squared_mean=outputs[..., 1:].square().mean(dim=2),  # the level has to climb
        values=values.gather(0, first_steps(held.stretch(shapes))),
    )


def descend(
    worker: Worker,
    rollout: Rollout,
    replay: Replay,
    again: Callable[[Rollout], Replay],
    advantages: Tensor,
    targets: Tensor,
    shown: dict[str, Tensor] | None = None,
    whole_group: bool = False,
) -> None:
    """`again` replays under newer weights. PPO takes a `whole_group` as it was scored."""
    args, valid, values = worker.args, rollout.valid, replay.values[:-1]
    explained = explained_variance(values[valid].detach(), targets[valid])
    shown = {"explained_variance": explained, **(shown or {})}
    if args.algo == "a3c":
        terms = a3c_terms(replay.log_probs[valid], values[valid], advantages[valid], targets[valid])
        push(worker, terms | shown, replay, valid)
        return
    fixed = torch.stack([advantages, targets, replay.log_probs, values]).detach()  # [4, T, N]
    columns = valid.any(dim=0).nonzero()[:, 0].numpy()
    parts = 1 if whole_group else min(args.minibatches, len(columns))
    for _ in range(args.ppo_epochs):
        for index in map(torch.from_numpy, np.array_split(worker.rng.permutation(columns), parts)):
            new, kept = again(rollout.columns(index)), valid[:, index]
            steps: Any = (new.log_probs[kept], new.values[:-1][kept], *fixed[:, :, index][:, kept])
            terms = ppo_terms(*steps, clip=args.clip_coef, normalise=not whole_group)
            push(worker, terms | shown, new, kept)
            worker.model.pull(worker.shared_model)


def push(worker: Worker, terms: dict[str, Tensor], replay: Replay, valid: Tensor) -> None:
    """One lock-free step of the shared model. A gradient that is not finite never gets there."""
    args, model, shared_model, optimizer, reporter, _ = worker
    entropy, squared_mean = replay.entropy[valid].mean(), replay.squared_mean[valid].mean()
    loss = terms["policy_loss"] + args.value_coef * terms["value_loss"]
    model.zero_grad()
    (loss - args.entropy_coef * entropy + args.effort_coef * squared_mean).backward()
    limit = args.max_grad_norm or float("inf")
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=True)
    if not norm.isfinite():
        reporter.dropped()
        return
    ensure_shared_grads(model, shared_model)
    optimizer.step()
    terms = terms | {"entropy": entropy, "effort": squared_mean, "grad_norm": norm}
    metrics = {name: value.item() for name, value in terms.items()}
    reporter.update(metrics | {"lr": optimizer.param_groups[0]["lr"]})
