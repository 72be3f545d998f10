"""Pilot's step as its formulas say it, one weight at a time and in float64.

It clips a spike, whitens, takes Adam's step, adds the decay, and shortens a step that is too long.
"""

import torch

from lrpilot.optim import whitening


class Side:
    """Of a covariance: estimates of its strongest directions, and of their variances."""

    def __init__(self, stored):
        basis, sketch, lengths = (tensor.double() for tensor in stored)
        self.basis, self.sketch = basis / lengths, sketch / lengths
        self.factors = 1 - lengths[0] ** 2

    def whiten(self, vectors, sketching):
        """Of the columns of `vectors`."""
        if sketching:
            self.sketch = 0.9 * self.sketch + vectors @ vectors.T @ self.basis
        return vectors - self.basis @ (1 - self.factors).diag() @ self.basis.T @ vectors

    def refresh(self):
        basis, triangle = torch.linalg.qr(
            self.sketch + 1e-4 * self.sketch.norm().clamp(min=1e-100) * self.basis
        )
        self.basis, variances = basis * triangle.diag().sign(), triangle.diag().abs()
        floor = max(variances.min(), variances.max() / 1000)
        self.factors = (floor / variances).sqrt().clamp(max=1 - 1e-6)
        self.sketch = self.basis * variances


class Weight:
    def __init__(self, weight, group, sides, start, decays, step_size, typical):
        """`sides` are the first ones. The decay pulls toward `start`. Scalars have a step size."""
        self.source, self.group, self.start, self.decays = weight, group, start, decays
        self.value, self.typical = weight.detach().double().clone(), typical
        self.left, self.right = (side and Side(side) for side in sides)
        self.exp_avg = self.exp_avg_sq = self.average = torch.zeros_like(self.value)
        self.first_size = self.step_size = step_size
        self.count = 0

    def direction(self, gradient, sketching):
        if not (self.left or self.right):
            return gradient
        matrix = gradient.reshape(
            (len(self.left.basis), -1) if self.left else (-1, len(self.right.basis))
        )
        matrix = self.left.whiten(matrix, sketching) if self.left else matrix
        matrix = self.right.whiten(matrix.T, sketching).T if self.right else matrix
        return matrix.reshape(gradient.shape) * (gradient != 0)

    def refresh(self):
        for side in filter(None, (self.left, self.right)):
            side.refresh()

    def adam(self, direction):
        (beta1, beta2), self.count = self.group["betas"], self.count + 1
        self.exp_avg = beta1 * self.exp_avg + (1 - beta1) * direction
        self.exp_avg_sq = beta2 * self.exp_avg_sq + (1 - beta2) * direction**2
        denominator = (self.exp_avg_sq / (1 - beta2**self.count)).sqrt() + self.group["eps"]
        step = -self.group["lr"] * self.exp_avg / (1 - beta1**self.count) / denominator
        return step if self.step_size is None else step * self.step_size / self.typical

    def decay(self, step, times, boost):
        """The group's weight decay already includes the boost once."""
        most, usual = (
            boost**2 * step.abs().mean() / 2,
            self.group["lr"] * self.group["weight_decay"],
        )
        boosted = usual * boost if self.group["role"] == "output" else usual
        shrink = max(usual / boost, min(boosted, 0.15 / max(times, 1)))
        return times * (shrink * (self.start - self.value)).clamp(-most, most)

    def adapt_size(self):
        steadiness = (self.exp_avg.abs() / self.exp_avg_sq.sqrt()).nan_to_num(0.4).clamp(max=1)
        most = torch.maximum(self.first_size, self.value.abs()).clamp(min=self.typical)
        least = self.first_size.clamp(max=self.typical)
        self.step_size = (self.step_size * (0.2 * (steadiness - 0.4)).exp()).clamp(least, most)


class LiteralStep:
    def __init__(self, weights):
        self.weights, self.steps, self.usual_norm = weights, 0, None

    def step(self, gradients, most_drop, boost):
        """Returns the drop and the slope. A gradient is None for a weight that sits this out."""
        self.steps += 1
        pairs = [
            (w, g.double()) for w, g in zip(self.weights, gradients, strict=True) if g is not None
        ]
        norm = sum(gradient.square().sum() for _, gradient in pairs).sqrt()
        finite, factor = bool(norm.isfinite()), 0.0
        if finite:
            allowed = min(norm, 4 * (self.usual_norm or norm))
            self.usual_norm = 0.9 * (self.usual_norm or norm) + 0.1 * allowed
            factor = allowed / norm
        given = dict(pairs) if finite else {}
        clipped = {w: factor * given.get(w, torch.zeros_like(w.value)) for w in self.weights}
        for weight in self.weights if self.steps == 1 else ():
            weight.direction(clipped[weight], sketching=True)
            weight.refresh()
        sketching, refreshing = whitening.due(self.steps)
        directions = {w: w.direction(clipped[w], sketching) for w in self.weights}
        for weight in self.weights if refreshing else ():
            weight.refresh()
        if not finite:
            return None

        steps = {weight: weight.adam(directions[weight]) for weight in given}
        drop = abs(sum((given[weight] * step).sum() for weight, step in steps.items()))
        slope = sum((given[weight] * weight.average).sum() for weight in steps)
        times = 1 if self.steps <= 100 else 5 * (self.steps % 5 == 0)
        for weight, step in steps.items():
            fixed = "weight_decay" in weight.group.get("fixed", "")
            step = step + weight.decay(step, times, boost) * (weight.decays and not fixed)
            step = step * min(1, most_drop / drop)
            step = step - fixed * weight.group["lr"] * weight.group["weight_decay"] * weight.value
            weight.value = weight.value + step
            weight.average = weight.average + (step - weight.average) / 20
            if weight.step_size is not None:
                weight.adapt_size()
        return torch.stack([drop, slope])
