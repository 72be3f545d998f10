"""The policy and value terms of A3C and PPO. Every argument holds the valid steps alone, flat."""

import torch
from torch import Tensor


def a3c_terms(
    log_probs: Tensor, values: Tensor, advantages: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    return {
        "policy_loss": -(log_probs * advantages).mean(),
        "value_loss": 0.5 * (values - targets).square().mean(),
    }


def ppo_terms(
    log_probs: Tensor,
    values: Tensor,
    advantages: Tensor,
    targets: Tensor,
    old_log_probs: Tensor,
    old_values: Tensor,
    *,
    clip: float,
    normalise: bool = True,
) -> dict[str, Tensor]:
    if normalise and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratio = log_probs - old_log_probs
    ratio = log_ratio.exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    near = old_values + (values - old_values).clamp(-clip, clip)
    error = torch.maximum((values - targets).square(), (near - targets).square())
    return {
        "policy_loss": -gain.mean(),
        "value_loss": 0.5 * error.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": ((ratio - 1).abs() > clip).float().mean(),
    }


def explained_variance(values: Tensor, targets: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for a constant one."""
    return 1 - (targets - values).var(correction=0) / (targets.var(correction=0) + 1e-8)
