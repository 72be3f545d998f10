"""Hands a worker's gradients to the shared model."""

from torch import nn


def ensure_shared_grads(model: nn.Module, shared_model: nn.Module, gpu: bool = False) -> None:
    """Make `model`'s gradients those that this process's next shared optimizer step applies.

    Gradients are private to a process, even on shared weights. They are set on every call, because
    `zero_grad` replaces the tensors. The copy blocks, so it is complete when it is read. `gpu` is
    accepted for code written against other A3C trainers; the devices decide.
    """
    for local, shared in zip(model.parameters(), shared_model.parameters(), strict=True):
        shared.grad = None if local.grad is None else local.grad.to(shared.device, copy=True)
