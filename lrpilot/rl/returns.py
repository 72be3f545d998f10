"""Returns and advantages. Rewards and flags are [T, N]; values are [T + 1, N]."""

import torch
import torch.nn.functional as F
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


def leads(rewards: Tensor, valid: Tensor) -> Tensor:
    """[T + 1, N]: how far each episode is ahead of its group before each step."""
    earned = F.pad(_against_spread(rewards * valid).cumsum(0), (0, 0, 1, 0))
    return earned - earned.mean(dim=1, keepdim=True)


def first_steps(stretch: Tensor) -> Tensor:
    """[T, N]: for each step, the first one of its stretch."""
    begins = F.pad(stretch[1:] != stretch[:-1], (0, 0, 1, 0))
    return (torch.arange(len(stretch))[:, None] * begins).cummax(0).values


def stretch_advantages(
    rewards: Tensor, values: Tensor, valid: Tensor, stretch: Tensor, gamma: float, tau: float
) -> tuple[Tensor, Tensor]:
    """`group_advantages`, where a step is a whole stretch, given again for each of its decisions.

    Each decision's value must be that at the start of its stretch: see `first_steps`. Also returns
    the weights by which all stretches count alike in a mean over the decisions.
    """

    def summed(each: Tensor) -> Tensor:
        zeros = rewards.new_zeros(int(stretch.max()) + 1, rewards.shape[1])
        return zeros.scatter_add(0, stretch, each * valid)

    lengths = summed(torch.ones_like(rewards))
    begun = summed(values[:-1]) / lengths.clamp(min=1)
    advantages = group_advantages(
        summed(rewards), F.pad(begun, (0, 0, 0, 1)), lengths > 0, gamma, tau
    )
    weights = lengths.sum(0).mean() / lengths.clamp(min=1)
    return advantages.gather(0, stretch), weights.gather(0, stretch)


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
