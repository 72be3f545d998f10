"""What an episode has earned so far, from its first objective and its latest."""

import math

from lrpilot.tasks.base import BaseTask

# A return stops getting worse here, so that there is room below it for a diverged trainee.
WORST_RETURN = -math.log(20)
DIVERGED_RETURN = WORST_RETURN - 1
_LEAST_LOSS = 1e-12
_LEAST_SHARE = 1e-3  # of a metric's first value; a count of errors can well reach 0
_KNEE = 0.1  # of the first value


class RewardScale:
    """Measures all the episodes of one task alike. A cost is the objective, turned to be minimised.

    A positive cost earns the log of its fall. Near zero that explodes, which is wrong for a cost
    that can cross zero: once one has, the log is followed only down to `_KNEE`.
    """

    def __init__(self, task: BaseTask) -> None:
        self.sign, self.is_loss = -1 if task.maximize else 1, task.metric is None
        self.signed = False

    def cost(self, objective: float) -> float:
        return self.sign * objective

    def see(self, objective: float, train_losses: list[float]) -> None:
        """Single batches cross zero well before the held-out mean comes near it."""
        costs = [self.cost(objective), *(train_losses if self.is_loss else ())]
        self.signed |= min(costs) < 0

    def earned(self, first_objective: float, objective: float) -> float:
        first, last = self.cost(first_objective), self.cost(objective)
        if first <= 0:  # an accuracy, or a log-likelihood; a large one is mostly its constant
            fall = math.asinh((first - last) / min(-first or 1.0, 1.0))
        elif self.signed and last < _KNEE * first:
            fall = -math.log(_KNEE) + math.asinh(_KNEE - last / first)
        else:
            least = _LEAST_LOSS if self.is_loss else _LEAST_SHARE * first
            fall = math.asinh(first / least) - math.asinh(last / least)
        return max(fall, WORST_RETURN)
