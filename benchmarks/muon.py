"""Muon on the hidden matrices, with AdamW on the rest: the peer that `Pilot` is set against.

`torch.optim.Muon` takes no kernels, and works in bfloat16, which most CPUs only emulate. This one
has its defaults, and its scaling `match_rms_adamw`, with which one rate suits both parts.
"""

import torch

_HIDDEN = ("early", "middle", "late")


def orthogonalised(matrix):
    """Five of Jordan et al.'s (2024) Newton-Schulz steps, on the shorter side."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(self, groups, lr=1e-3):
        super().__init__(groups, {"lr": lr, "weight_decay": 0.01})
        self.hidden = [group for group in self.param_groups if group["role"] in _HIDDEN]
        rest = [group for group in self.param_groups if group["role"] not in _HIDDEN]
        self.rest = torch.optim.AdamW(rest, fused=True)

    @torch.no_grad()
    def step(self, closure=None):
        self.rest.step()
        for group in self.hidden:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.05)
                step = orthogonalised(p.grad.lerp(mean, 0.95).flatten(1))
                p.mul_(1 - 0.1 * group["lr"])
                p.sub_(step.reshape(p.shape), alpha=0.2 * max(step.shape) ** 0.5 * group["lr"])
