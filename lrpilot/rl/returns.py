"""Returns and advantages. Rewards and flags are [T, N]; values are [T + 1, N]."""

import torch
from torch import Tensor

# Keeps a group whose episodes end almost alike from having its noise blown up.
GROUP_SPREAD_FLOOR = 0.05


def _accumulate(terms: Tensor, carries: Tensor) -> Tensor:
    """out[t] = terms[t] + carries[t] * out[t + 1]. NumPy's calls cost a tenth of torch's."""
    out, carry = terms.numpy().copy(), carries.numpy()
    for t in reversed(range(len(out) - 1)):
        out[t] += carry[t] * out[t + 1]
    return torch.from_numpy(out)


def gae(
    rewards: Tensor, values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, tau: float
) -> Tensor:
    """Generalised advantage estimation. Truncation bootstraps; termination does not."""
    errors = rewards + gamma * values[1:] * ~terminated - values[:-1]
    return _accumulate(errors, (~(terminated | truncated)).to(errors.dtype) * gamma * tau)


def discounted_returns(
    rewards: Tensor, values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float
) -> Tensor:
    """Plain discounted sums, completed by the value wherever the rollout cuts an episode short."""
    cut = truncated.clone()
    cut[-1] = True
    terms = rewards + gamma * values[1:] * (cut & ~terminated)
    return _accumulate(terms, (~(terminated | truncated)).to(terms.dtype) * gamma)


def _against_spread(rewards: Tensor) -> Tensor:
    return rewards / (rewards.sum(0).std(correction=0) + GROUP_SPREAD_FLOOR)


def episode_advantages(rewards: Tensor, valid: Tensor) -> Tensor:
    """[T, N]: at every step, how its whole episode did against the others of its group.

    An episode that ends early is scaled up, so that in a mean over steps all count alike.
    """
    totals, lengths = _against_spread(rewards * valid).sum(0), valid.sum(0).clamp(min=1)
    return ((totals - totals.mean()) * lengths.float().mean() / lengths).expand_as(rewards)


def group_advantages(
    rewards: Tensor, values: Tensor, valid: Tensor, gamma: float, tau: float
) -> Tensor:
    """GAE for N whole episodes of one task and seed, each measured against the others.

    The task decides most of a return, and subtracting the group's mean removes that part. Dividing
    by the group's spread lets every task count, however strongly it reacts to the rate. The critic
    is left to predict only who is ahead.
    """
    rewards = _against_spread(rewards * valid)
    values = torch.cat([values[:-1] * valid, torch.zeros_like(values[:1])])
    rewards, values = (x - x.mean(dim=1, keepdim=True) for x in (rewards, values))
    never = torch.zeros_like(valid)
    return gae(rewards, values, never, never, gamma, tau)
