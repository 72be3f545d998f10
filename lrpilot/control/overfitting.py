"""Does the run overfit? `Validation` tells by the validation loss, and `Memorising` without it."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

VALIDATIONS = 4  # the latest is compared with the mean of the others
BRAKE, MOST_BRAKES = 7.0, 2  # overfitting divides the level by the first, so many times at most
_STEPS = 12  # the fewest whose mean stands for the training loss
_LEAST_FIT, _ERRORS = 0.1, 2.5  # a change of its log must exceed 0.1, and 2.5 standard errors
_OVERFITS, _RECOVERS = 0.1, 0.5  # the shares of its fall that the validation loss follows
_LEAST_GAIN = 0.03
_LEAST_RISE = 0.3
_SHORTEST_PASS, _AROUND = 4, 48  # steps. A fall is fitted to at most so many on each side
_GAP_MEMORY, _CLEAR_GAP, _DOUBT = 0.75, 0.15, 1.5  # the last in standard errors
_SAME_ORDER = 0.7  # the correlation of two passes' losses that shows unshuffled data
_NOISY = 0.3  # a held-out loss below this share of the first one shows data with little noise
_SURE = 0.01  # of its first loss. Below that, a classifier has little to gain and much to lose
_SHORT_PASS = 10  # steps. In a shorter one a fall is seen late, or not at all
_MOST_EXCESS = 5.0


@dataclass
class Validation:
    """Only changes of logs count, since it may be in other units than the training loss."""

    values: list[float] = field(default_factory=list)  # the latest
    ceiling: float = math.inf  # on the level
    brakes: int = 0  # how often it has been lowered
    pending: float | None = None  # a validation loss that no decision has seen
    recent: list[float] = field(default_factory=list)  # training losses
    # Where both last fell: logs of the validation and the training loss, and the second's error.
    anchor: list[float] | None = None
    positive: bool = True  # whether the anchor's validation was
    lowest: list[float] | None = None  # the log of the training loss, and its error
    # For the features: the latest positive value, the best, and their gaps to the training loss.
    latest: float | None = None
    best: float = math.inf
    gap: float = 0.0
    first_gap: float | None = None

    def observe(self, loss: float) -> None:
        earlier = [value for value in self.values if math.isfinite(value)]
        self.values = [*earlier, loss][-VALIDATIONS:]
        if loss not in earlier[-1:]:  # a repeat was not measured anew
            self.pending = loss

    @property
    def worsening(self) -> bool:
        """Not against the best so far: one lucky value would hold the level down for good."""
        *earlier, latest = self.values or [0.0]
        return not math.isfinite(latest) or bool(earlier and latest > statistics.mean(earlier))

    def features(self, log_train_loss: float) -> dict[str, float]:
        if self.values and 0 < self.values[-1] < math.inf and self.values[-1] != self.latest:
            self.latest, self.best = self.values[-1], min(self.best, self.values[-1])
            self.gap = math.log(self.latest) - log_train_loss
            self.first_gap = self.gap if self.first_gap is None else self.first_gap
        if self.latest is None or self.first_gap is None:
            return {}
        return {
            "has_validation": 1.0,
            "validation_over_best": math.asinh(math.log(self.latest / self.best) / 0.05),
            "validation_gap": math.asinh((self.gap - self.first_gap) / 0.3),
        }

    def update(self, window: Sequence[float], level: float, past_warmup: bool) -> bool:
        """Before each decision, with the training losses since the last: sets the `ceiling`.

        Returns whether the training loss has risen so clearly that a new phase must have begun, as
        by pruning or a new loss. The validations so far then say nothing of it.
        """
        finite = [loss for loss in window if math.isfinite(loss)]
        losses = [*self.recent, *finite][-max(len(finite), _STEPS) :]
        self.recent, latest, self.pending = losses[-_STEPS:], self.pending, None
        if len(losses) < _STEPS or (mean := statistics.fmean(losses)) <= 0:
            return False
        jumps = statistics.fmean(abs(b - a) for a, b in itertools.pairwise(losses))
        training, error = math.log(mean), jumps / mean / math.sqrt(len(losses))
        lowest = self.lowest = min(self.lowest or [math.inf], [training, error])
        if training - lowest[0] > max(_LEAST_RISE, _ERRORS * math.hypot(error, lowest[1])):
            self.ceiling, self.brakes, self.anchor, self.lowest = math.inf, 0, None, None
            self.values = []
            return True
        if latest and math.isfinite(latest):
            self._compare(latest, [training, error], level if past_warmup else None)
        return False

    def _compare(self, latest: float, training: list[float], level: float | None) -> None:
        """A measure that is maximized comes negated. Its changes are small, so any gain will do."""
        validation, is_loss = math.log(abs(latest)) * math.copysign(1, latest), latest > 0
        if is_loss != self.positive:  # a correlation may cross zero, where logs do not compare
            self.anchor, self.positive = None, is_loss
        # Before the level has been found, a ceiling could end a run that has learned nothing.
        if self.anchor is not None and level is not None:
            gain, fit = self.anchor[0] - validation, self.anchor[1] - training[0]
            clear = fit > max(_LEAST_FIT, _ERRORS * math.hypot(training[1], self.anchor[2]))
            if clear and gain < _OVERFITS * fit * is_loss:
                if self.brakes < MOST_BRAKES:
                    self.ceiling, self.brakes = level / BRAKE, self.brakes + 1
                self.anchor = [min(validation, self.anchor[0]), *training]
                return
            if gain > max(_LEAST_GAIN, _RECOVERS * fit) * is_loss:
                self.ceiling, self.brakes = math.inf, 0
        if self.anchor is None or validation < self.anchor[0]:
            self.anchor = [validation, *training]


@dataclass
class Memorising:
    """Estimates the held-out loss from the training loss of a run that repeats its data.

    A shuffled pass begins with examples seen half a pass ago, on average, and ends with ones seen
    a pass and a half ago. So between two passes the loss falls by what has been memorised. Until
    such falls add up, the training loss is still a held-out loss.
    """

    # A step lowers the loss of its own batch by its drop, more than that of any other. Summed over
    # the passes, that predicts the share of the training loss that has been memorised.
    share: float = 0.0
    recent: list[float] = field(default_factory=list)  # training losses
    noise: list[float] = field(default_factory=list)  # of those around the last end of a pass
    gap: float = 0.0  # the sum of the recent falls, in the log of the loss
    error: float = 0.0  # its standard error
    held_out: float = 0.0  # 0 until the gap has been clear

    @property
    def is_clear(self) -> bool:
        return self.gap > _CLEAR_GAP + _DOUBT * self.error

    def features(self) -> dict[str, float]:
        return {
            "memorised": math.log1p(10 * self.share) / 2,
            "pass_fall": math.asinh(self.gap / (_CLEAR_GAP + _DOUBT * self.error)),
        }

    def update(self, window: Sequence[float], step: int, steps_per_epoch: float) -> None:
        """Before each decision, with the training losses since the last. They end at `step`."""
        if steps_per_epoch < _SHORTEST_PASS:
            return
        side, losses = int(min(0.75 * steps_per_epoch, _AROUND)), [*self.recent, *window]
        self.recent, first = losses[-2 * side :], step - len(losses)
        ends = range(max(1, int(first / steps_per_epoch)), int(step / steps_per_epoch) + 1)
        for end in (round(passes * steps_per_epoch) for passes in ends):
            if end - side >= first and step - len(window) < end + side <= step:
                self._read_pass(np.array(losses[end - side - first : end + side - first]))

    def _read_pass(self, losses: np.ndarray) -> None:
        """Its end lies in the middle of these losses. A fall is fitted beside a smooth trend."""
        if not (np.isfinite(losses).all() and losses.min() >= 0 < losses.max()):
            return
        # Near the mean this changes as the log does. A small batch's loss may be near 0.
        logs = 1.3 * np.log(losses / losses.mean() + 0.3)
        time = np.linspace(-1, 1, len(logs))
        terms = np.stack([time < 0, time**0, time, time**2], axis=1)
        inverse = np.linalg.pinv(terms)
        fall, residuals = inverse[0] @ logs, logs - terms @ inverse @ logs
        error = math.sqrt(inverse[0] @ inverse[0] * (residuals @ residuals) / (len(logs) - 4))
        # In a fixed order, a fall would only show which batches are hard.
        noise, earlier = np.diff(residuals), np.array(self.noise)
        limit = _SAME_ORDER * np.linalg.norm(noise) * np.linalg.norm(earlier)
        same_order = len(earlier) == len(noise) and noise @ earlier > limit
        self.noise = noise.tolist()
        self.gap = 0.0 if same_order else _GAP_MEMORY * self.gap + float(fall)
        self.error = math.hypot(_GAP_MEMORY * self.error, error)
        if self.is_clear and not self.held_out:  # by now the loss holds about half of the gap
            self.held_out = float(losses.mean()) * math.exp(min(self.gap, 1.5) / 2)

    def excess(self, loss: float, first_loss: float) -> float:
        """The factor by which the training loss lies under the held-out one, as the falls bear out.

        Data with little noise may be fitted closely, so there the held-out loss counts for less.
        """
        floor = 0.9 * self.held_out * min(1.0, self.held_out / (_NOISY * first_loss))
        return max(1.0, min(floor / loss, math.exp(self.gap), _MOST_EXCESS))


def overconfidence(loss: float, first_loss: float, steps_per_epoch: float) -> float:
    """In the place of `Memorising.excess`, for a classifier whose passes are too short for it."""
    floor = _SURE * first_loss if steps_per_epoch < _SHORT_PASS else 0.0
    return max(1.0, min(floor / loss, _MOST_EXCESS))
