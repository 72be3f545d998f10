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
from lrpilot.rl.held_noise import HeldNoise, held_log_probs, in_effect, spreads
from lrpilot.rl.losses import a3c_terms, explained_variance, ppo_terms
from lrpilot.rl.returns import discounted_returns, episode_advantages, gae, group_advantages
from lrpilot.rl.rollout import Rollout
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
    start, update = LEARNERS[args.learner]

    with contextlib.closing(env):
        play = start(worker, player)
        while reporter.keep_training():
            model.pull(shared_model)
            rollout = play()
            if rollout is None or not rollout.valid.any():
                continue
            reporter.count("steps", int(rollout.valid.sum()))
            if args.rew_clip:
                rollout.rewards.clamp_(-args.rew_clip, args.rew_clip)
            set_rates(args, optimizer, reporter.progress)
            update(worker, rollout)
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


def start_rollouts(worker: Worker, player: Agent) -> Callable[[], Rollout | None]:
    player.reset(worker.rng.integers(2**62, size=worker.args.num_envs).tolist())
    return lambda: player.collect(worker.args.num_steps)


def update_on_rollout(worker: Worker, rollout: Rollout) -> None:
    """A stretch of any episodes, against the critic, whose unit is the returns' spread."""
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


def start_groups(worker: Worker, player: Agent) -> Callable[[], Rollout | None]:
    args, rng = worker.args, worker.rng
    return lambda: player.play_group(int(rng.integers(2**62)), args.group_size, args.max_steps)


def update_on_group(worker: Worker, rollout: Rollout) -> None:
    """Whole episodes of one seed, each decision against the group's and the critic."""
    replay = worker.model(rollout)
    descend(worker, rollout, replay, worker.model, *against_group(worker.args, rollout, replay))


def start_held(worker: Worker, player: Agent) -> Callable[[], Rollout | None]:
    std = spreads(worker.args.explore)
    player.held = HeldNoise(std, worker.rng)
    # Adam would move the shapes that are not explored at full speed, blind to the reward.
    weights: Any = worker.model.actor.shape_weights
    weights.register_hook(lambda gradient: gradient * (std > 0))
    return start_groups(worker, player)


def update_on_held(worker: Worker, rollout: Rollout) -> None:
    """Whole episodes of one seed, each of them one choice of held noise, against the group's."""
    args = worker.args
    again = functools.partial(replay_held, worker.model, spreads(args.explore), args.family)
    replay = again(rollout)
    advantages = episode_advantages(rollout.rewards, rollout.valid)
    targets = against_group(args, rollout, replay)[1]
    descend(worker, rollout, replay, again, advantages, targets, whole_group=True)


LEARNERS = {
    "rollouts": (start_rollouts, update_on_rollout),
    "groups": (start_groups, update_on_group),
    "held": (start_held, update_on_held),
}


def against_group(args: Settings, rollout: Rollout, replay: Replay) -> tuple[Tensor, Tensor]:
    """Advantages, and the critic's targets. Both are [T, N], in units of the group's spread."""
    values, tau = replay.values.detach(), args.tau if args.gae else 1.0
    advantages = group_advantages(rollout.rewards, values, rollout.valid, args.gamma, tau)
    return advantages, values[:-1] + advantages


def replay_held(model: ActorCritic, std: Tensor, tasks_differ: bool, rollout: Rollout) -> Replay:
    """Each step carries its episode's one choice. Tasks may differ in which controls they have."""
    (outputs, replay), inputs = model.unroll(rollout), rollout.inputs[:-1]
    shifts = rollout.choices - outputs
    if tasks_differ:
        shifts = shifts * in_effect(inputs, rollout.valid)
    whole = held_log_probs(model.actor.shapes(inputs), shifts, rollout.valid, std)
    return replay._replace(
        log_probs=whole.expand_as(replay.log_probs),
        entropy=torch.zeros_like(replay.entropy),
        squared_mean=outputs[..., 1:].square().mean(dim=2),  # the level has to climb
    )


def descend(
    worker: Worker,
    rollout: Rollout,
    replay: Replay,
    again: Callable[[Rollout], Replay],
    advantages: Tensor,
    targets: Tensor,
    whole_group: bool = False,
) -> None:
    """`again` replays under newer weights. PPO takes a `whole_group` as it was scored."""
    args, valid, values = worker.args, rollout.valid, replay.values[:-1]
    explained = {"explained_variance": explained_variance(values[valid].detach(), targets[valid])}
    if args.algo == "a3c":
        terms = a3c_terms(replay.log_probs[valid], values[valid], advantages[valid], targets[valid])
        push(worker, terms | explained, replay, valid)
        return
    fixed = torch.stack([advantages, targets, replay.log_probs, values]).detach()  # [4, T, N]
    columns = valid.any(dim=0).nonzero()[:, 0].numpy()
    parts = 1 if whole_group else min(args.minibatches, len(columns))
    for _ in range(args.ppo_epochs):
        for index in map(torch.from_numpy, np.array_split(worker.rng.permutation(columns), parts)):
            new, kept = again(rollout.columns(index)), valid[:, index]
            steps: Any = (new.log_probs[kept], new.values[:-1][kept], *fixed[:, :, index][:, kept])
            terms = ppo_terms(*steps, clip=args.clip_coef, normalise=not whole_group)
            push(worker, terms | explained, new, kept)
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
