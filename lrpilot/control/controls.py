"""What a controller sets at one optimizer step."""

from typing import NamedTuple

MATRIX_ROLES = ("input", "early", "middle", "late", "output")
VECTOR_ROLES = ("gain", "bias")
ROLES = MATRIX_ROLES + VECTOR_ROLES
EVEN = (1.0,) * len(ROLES)


class Controls(NamedTuple):
    rate: float  # the level times the base schedule
    factors: tuple[float, ...] = EVEN  # on the rate, for each of ROLES
    momentum: float | None = None  # None keeps the optimizer's own

    def rate_of(self, role: str | None) -> float:
        return self.rate * self.factors[ROLES.index(role)] if role in ROLES else self.rate
