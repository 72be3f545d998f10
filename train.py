"""One worker's loop: copy the weights, roll out, and push gradients into the shared model."""

import copy
import functools
from collections.abc import Callable

import numpy as np
import torch
from setproctitle import setproctitle
from torch import Tensor
from torch.optim import Optimizer

from environment import create_vector_env, use_device
from lrpilot.rl.held_noise import HeldNoise, spreads
from lrpilot.rl.losses import a3c_terms, explained_variance, ppo_terms
from lrpilot.rl.returns import discounted_returns, episode_advantages, gae, group_advantages
from lrpilot.rl.rollout import Rollout
from lrpilot.run.progress import Reporter
from lrpilot.run.settings import Settings, discount_for
from model import ActorCritic, Replay
from player_util import Agent
from utils import ensure_shared_grads

Apply = Callable[[dict[str, Tensor], Replay, Tensor], None]
_SETTLING_UPDATES, _LEAST_SHARE = 10, 0.1


def train(
    rank: int,
    args: Settings,
    shared_model: ActorCritic,
    optimizer: Optimizer,
    link: Reporter | None = None,
) -> None:
    """Train until the budget is spent. Without a `link` the worker keeps its own counts."""
    setproctitle(f"Train Agent: {rank}")
    link = link or Reporter.alone(args)
    # The counts are part of the seed, so that a resumed or restarted worker meets new episodes.
    rng = np.random.default_rng([args.seed, rank, link.board.totals()["steps"]])
    grouped = args.group_size > 1
    env = create_vector_env(args.env, args, args.num_envs, use_device(args.gpu_of(rank)), grouped)
    model = copy.deepcopy(shared_model)
    model.held_std = spreads(args.explore) if args.noise == "held" else None
    model.tasks_differ = args.family
    held = None if model.held_std is None else HeldNoise(model.held_std, rng)
    player = Agent(model.actor, env, rng, link.episode, link.keep_training, link.decided, held)
    update = ppo_update if args.algo == "ppo" else a3c_update
    apply = functools.partial(push, args, model, shared_model, optimizer, link)
    if not grouped:
        player.reset(rng.integers(2**62, size=args.num_envs).tolist())

    while link.keep_training():
        model.pull(shared_model)
        if grouped:
            rollout = player.play_group(int(rng.integers(2**62)), args.group_size, args.max_steps)
        else:
            rollout = player.collect(args.num_steps)
        if rollout is None or not rollout.valid.any():
            continue
        link.rollout(int(rollout.valid.sum()))
        set_rates(args, optimizer, link)
        returns = update(args, model, rollout, apply, rng)
        observations = player.take_observations()
        if not args.load_rms_data:
            shared_model.actor.normaliser.update(link.slot, observations)
        if not grouped:
            shared_model.returns.update(link.slot, returns[rollout.valid].numpy()[:, None])
    env.close()
    link.flush()


def set_rates(args: Settings, optimizer: Optimizer, link: Reporter) -> None:
    """The curves' steps shrink, so that they average more episodes, whenever the run may end."""
    settling = (1 + link.board.totals()["updates"] / _SETTLING_UPDATES) ** -0.75
    rates = (args.lr, args.curve_lr * max(settling, _LEAST_SHARE))
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = rate * (1 - link.board.progress if args.anneal_lr else 1)


def estimate(
    args: Settings, model: ActorCritic, rollout: Rollout, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Advantages in the critic's units, and returns in the reward's. Both [T, N].

    A group's rewards are scaled to the critic's units first.
    """
    rewards, gamma = rollout.rewards, discount_for(args, model.actor.discrete)
    if args.rew_clip:
        rewards = rewards.clamp(-args.rew_clip, args.rew_clip)
    if args.group_size > 1:
        tau = args.tau if args.gae else 1.0
        advantages = group_advantages(rewards, values, rollout.valid, gamma, tau)
        whole = episode_advantages(rewards, rollout.valid) if args.noise == "held" else advantages
        return whole, values[:-1] + advantages
    mean, std = (moment.item() for moment in model.returns.moments())
    values, ends = mean + std * values, (rollout.terminated, rollout.truncated)
    if args.gae:
        returns = values[:-1] + gae(rewards, values, *ends, gamma, args.tau)
    else:
        returns = discounted_returns(rewards, values, *ends, gamma)
    return (returns - values[:-1]) / std, returns


def a3c_update(
    args: Settings, model: ActorCritic, rollout: Rollout, apply: Apply, rng: np.random.Generator
) -> Tensor:
    replay, valid = model(rollout), rollout.valid
    advantages, returns = estimate(args, model, rollout, replay.values.detach())
    values, advantages = replay.values[:-1][valid], advantages[valid]
    targets = returns[valid] if args.group_size > 1 else values.detach() + advantages
    terms = a3c_terms(replay.log_probs[valid], values, advantages, targets)
    apply(terms | {"explained_variance": explained_variance(values, targets)}, replay, valid)
    return returns


def ppo_update(
    args: Settings, model: ActorCritic, rollout: Rollout, apply: Apply, rng: np.random.Generator
) -> Tensor:
    with torch.no_grad():
        old = model(rollout)
    advantages, returns = estimate(args, model, rollout, old.values)
    old_values, valid = old.values[:-1], rollout.valid
    targets = returns if args.group_size > 1 else old_values + advantages
    explained = explained_variance(old_values[valid], targets[valid])
    fixed = torch.stack([advantages, targets, old.log_probs, old_values])  # [4, T, N]
    columns = valid.any(dim=0).nonzero()[:, 0].numpy()
    fresh = args.noise == "fresh"  # held noise is learned from in whole groups, as they are scored
    for _ in range(args.ppo_epochs):
        parts = min(args.minibatches, len(columns)) if fresh else 1
        for part in np.array_split(rng.permutation(columns), parts):
            index = torch.from_numpy(part)
            batch = rollout.columns(index)
            new = model(batch)
            log_probs, values = new.log_probs[batch.valid], new.values[:-1][batch.valid]
            earlier = fixed[:, :, index][:, batch.valid]
            terms = ppo_terms(log_probs, values, *earlier, clip=args.clip_coef, normalise=fresh)  # type: ignore[misc]
            apply(terms | {"explained_variance": explained}, new, batch.valid)
    return returns


def push(
    args: Settings,
    model: ActorCritic,
    shared_model: ActorCritic,
    optimizer: Optimizer,
    link: Reporter,
    terms: dict[str, Tensor],
    replay: Replay,
    valid: Tensor,
) -> None:
    """One lock-free step of the shared model. A gradient that is not finite never gets there."""
    terms = terms | {"entropy": replay.entropy[valid].mean(), "effort": replay.effort[valid].mean()}
    loss = terms["policy_loss"] + args.value_coef * terms["value_loss"]
    model.zero_grad()
    (loss - args.entropy_coef * terms["entropy"] + args.effort_coef * terms["effort"]).backward()
    if model.held_std is not None:  # Adam would move the others at full speed, blind to the reward
        model.actor.curves.grad *= model.held_std > 0  # type: ignore[operator]
    limit = args.max_grad_norm or float("inf")
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=True)
    if not norm.isfinite():
        link.dropped()
        return
    ensure_shared_grads(model, shared_model)
    optimizer.step()
    if args.algo == "ppo":  # its next minibatch comes before the loop's next copy
        model.pull(shared_model)
    metrics = {name: value.item() for name, value in terms.items()}
    link.update(metrics | {"grad_norm": norm.item(), "lr": optimizer.param_groups[0]["lr"]})
