"""Guards on the size of a step, for runs that are unlike those which a controller has met.

They judge a step by its *promise*: the share of the loss that it would remove if the loss were
linear. That depends on no unit. Where SGD has settled, a quarter of its promise is the share of the
loss that its own noise causes, so a promise of 4 diverges (Yaida 2018, arXiv 1810.00004).
"""

import math
from dataclasses import dataclass, field

import numpy as np

from lrpilot.control.rules import Reading

PROBE = 1e-10  # on the level of SGD, until a gradient has shown the loss's unit
_FAINT, _MOST_PROMISE, _DIVERGING = 0.08, 0.6, 4.0
_FADING = 0.9  # at each decision
_BRITTLE_STRIDE, _MOST_STRIDE, _MOST_TRAVEL = 0.06, 0.16, 0.5  # the last is of a whole window
_STURDY, _DEEP, _PLAIN = 4.0, 8, -0.98  # see `StepGauge.brittle`
_STRAIGHT_STEPS = 50
_GROWN, _UNIT_STEP = 8.0, 1e3
_DOWNHILL, _STRAIGHT, _LEAP = -0.3, -0.6, 10.0
_OPENING, _EPS = 8, 1e-8
_UNDERSIZED, _GROWING_STRIDE = 0.02, 0.05


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean()) if values.size else 0.0


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float((a * b).mean()) / (_rms(a) * _rms(b) or 1.0)


def _over(limit: float, value: float) -> float:
    return limit / value if value else math.inf


def _unit_of_rate(reading: Reading) -> float:
    """From SGD's first gradient: a rate that is about 1 for ordinary weights and losses."""
    weights, _, gradient = reading.matrices
    size, pull = _rms(weights), _rms(gradient[gradient != 0])
    if not 0 < pull < math.inf:
        return 1.0
    loss = next((abs(loss) for loss in reversed(reading.losses) if math.isfinite(loss)), 0.0)
    by_loss = 5 * loss / reading.whole(np.square(gradient))
    if not (size and loss):
        return float(size / pull or by_loss or 1.0)
    # The loss knows of curvature, but it may hover at 0 or hold a constant.
    return float(np.clip(by_loss, 0.01 * size / pull, size / pull))


@dataclass
class StepGauge:
    """What the sampled steps say of the rate. `promise` and `stride` are those of a rate of 1."""

    probing: bool = False  # see PROBE
    rate: float = 0.0  # of the last sampled step
    promise: float = 0.0
    hazard: float = 0.0  # follows the promise up, and fades slowly: one sample may miss an edge
    # A shallow network without momentum: few directions hold the whole promise, and nothing damps
    # them. Others train best at a promise of about 1, and bear several times that.
    brittle: bool = False
    # A step over its weights, in the layer where that is second largest. One layer alone may grow
    # at any pace, as a head that starts at zero does: the loss sharpens when two grow together.
    stride: float = 0.0
    slope: float = 0.0  # the cosine of a gradient with the move before it
    sharpening: float = 1.0  # how the promise has grown since the last decision
    # Four layers or more and no norm, whose steps move the weights far and the loss hardly at all.
    # They will grow to their targets' size ever faster, and sharpen by orders of magnitude.
    undersized: bool = False
    burnt: bool = False  # the steps have been to blame for a blow-up that nothing bounds
    under_eps: bool = False  # RMSprop is plain SGD when its gradients are shorter than its eps
    opening: list[float] = field(default_factory=list)  # the run's first losses
    previous: np.ndarray | None = None
    first: list[float] | None = None  # the weights' size, and the promise
    saturated: bool = False  # the weights have outgrown the promise, as they do behind a tanh
    signed: bool = False  # a loss has been negative, so its size says nothing
    unit: float = 1.0  # see `_unit_of_rate`
    lost: bool = False  # rounding has swallowed every step so far, for all their gradients

    def end_probe(self, reading: Reading, adaptive: bool) -> float:
        self.unit = 1.0 if adaptive else _unit_of_rate(reading)
        self.lost, self.probing = True, False
        return self.unit

    def correct_unit(self) -> float:
        """A factor on it, for Adadelta: its steps are shorter than a long gradient suggests."""
        factor = _UNIT_STEP if self.lost and self.unit * _UNIT_STEP < 1 else 1.0
        self.unit *= factor
        return factor

    def update(self, reading: Reading, rate: float) -> None:
        """`rate` is that of the sampled step."""
        losses = [loss for loss in reading.losses if math.isfinite(loss)]
        self.signed |= min(losses, default=0.0) < 0
        sample = reading.matrices
        if not np.isfinite(sample).all():
            self.slope = 0.0
            return
        (weights, after, gradient), self.rate = sample, rate
        step = (after - weights) / rate
        self.lost &= not step.any()
        if self.previous is not None and self.previous.shape == weights.shape:
            self.slope = (self.slope + _cosine(weights - self.previous, gradient)) / 2
        # Layer by layer, since their rates differ.
        along = [_cosine(u, g) for u, g in zip(step, gradient, strict=True) if u.any()]
        self.brittle = len(weights) < _DEEP and min(along, default=0.0) < _PLAIN
        self.under_eps = self.brittle and _rms(gradient) < _EPS
        self.previous = weights
        strides = sorted(_rms(u) / (_rms(w) or math.inf) for u, w in zip(step, after, strict=True))
        stride = strides[-2] if len(strides) > 1 else 0.0
        self.stride = max(
            stride, _FADING * self.stride if self.brittle else (stride + self.stride) / 2
        )
        if self.signed or not any(losses):
            self.promise = self.hazard = 0.0
            return
        effect = reading.whole(np.abs(gradient * step))
        # A hard batch has a long gradient, so it is measured against its own loss.
        now = min(effect / max(losses[-1], sum(losses) / len(losses)), _DIVERGING / rate)
        if len(weights) > 2:  # two layers sharpen no faster than their stride foretells
            self.sharpening = max(1.0, now / (self.promise or math.inf))
        self.promise = (now + (self.promise or now)) / 2
        self.hazard = max(self.promise / (1 if self.brittle else _STURDY), _FADING * self.hazard)
        compounds = len(weights) > 3 and "gain" not in reading.roles
        self.undersized = compounds and now < stride * (self.undersized or _UNDERSIZED)
        self.opening = (self.opening + losses)[:_OPENING]
        # The sample may lack what is unstable, such as the last bias, but the loss shows it.
        worse = len(losses) >= _OPENING and np.mean(losses) > max(self.opening)
        if worse and self.brittle and self.slope > _STRAIGHT and not self.saturated:
            self.blew_up(rate)
        if self.promise and (size := _rms(after)):
            self.first = self.first or [size, self.promise]
            growth = size / self.first[0]
            self.saturated = len(weights) > 1 and growth > max(_GROWN, self.promise / self.first[1])

    def blew_up(self, rate: float, cut: float = 4.0) -> None:
        """Keeps SGD halfway down that cut for a while, if its steps were long enough to blame."""
        if not self.brittle:  # momentum carries the rise on after the first cut
            rate = max(rate, self.rate)
        if self.promise * rate * cut > _FAINT:
            self.burnt = not self.saturated
            self.hazard = max(self.hazard, math.sqrt(cut) * _MOST_PROMISE / rate)

    def stable_rate(self, steps: int) -> float:
        """The highest at which SGD can take that many steps unwatched."""
        rate = _over(_MOST_PROMISE, self.hazard)
        if self.saturated:
            return rate
        # Weights that are far too small for their targets grow ever faster, and the loss hides it.
        travel = self.stride * max(0.0, -self.slope) * min(steps, _STRAIGHT_STEPS)
        travel *= self.sharpening if self.slope < _STRAIGHT else 1.0
        most_stride = _BRITTLE_STRIDE if self.brittle else _MOST_STRIDE
        most_stride = _GROWING_STRIDE / self.sharpening if self.undersized else most_stride
        rate = min(rate, _over(most_stride, self.stride), _over(_MOST_TRAVEL, travel))
        # The loss may sharpen on the way, so the edge is approached in stages.
        return min(rate, max(rate / 3, 1.5 * self.rate)) if self.brittle else rate

    def leap(self, rate: float, steps: int) -> float:
        """A factor on a rate at which that many steps, all downhill, would leave half the loss."""
        promised = self.promise * rate * steps
        return min(2 / promised, _LEAP) if self.slope < _DOWNHILL and 0 < promised < 1 else 1.0
