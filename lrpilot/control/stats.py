"""Running mean and variance that many processes update without a lock."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def pool(rows: np.ndarray) -> np.ndarray:
    """Merge rows of [count, mean, variance] x features into one."""
    counts, means, variances = rows[:, 0], rows[:, 1], rows[:, 2]
    count = counts.sum(axis=0)
    share = counts / np.maximum(count, 1)
    mean = (share * means).sum(axis=0)
    return np.stack([count, mean, (share * (variances + (means - mean) ** 2)).sum(axis=0)])


class RunningStats(nn.Module):
    """Each writer owns a row, and readers pool the rows.

    So no update is lost, and a writer that is killed blocks nobody. Row 0 holds what was loaded or
    came from other machines. The `state_dict` holds the pooled values alone.
    """

    rows: Tensor

    def __init__(self, size: int, writers: int = 1) -> None:
        super().__init__()
        rows = torch.zeros(1 + writers, 3, size, dtype=torch.float64, device="cpu")
        self.register_buffer("rows", rows, persistent=False)

    def update(self, writer: int, values: np.ndarray) -> None:
        """Add [examples, size] values. Rows with a NaN or an infinity are left out."""
        values = values[:, : self.rows.shape[2]]
        values = values[np.isfinite(values).all(axis=1)].astype(np.float64)
        if len(values):
            row = self.rows.numpy()[1 + writer]
            count = np.full(values.shape[1], len(values))
            row[:] = pool(np.stack([row, np.stack([count, values.mean(0), values.var(0)])]))

    def pooled(self) -> np.ndarray:
        return pool(self.rows.numpy().copy())

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation: 0 and 1 until there is data to go by."""
        count, mean, variance = self.pooled()
        if count[0] < 2:
            return np.zeros_like(mean), np.ones_like(mean)
        # A feature that has never varied is passed on unscaled when it does.
        varied = variance > 1e-14 * mean**2
        std: Any = np.where(varied, np.sqrt(variance), np.maximum(np.abs(mean), 1.0))
        return mean, std

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.pooled())

    def set_extra_state(self, state: Any) -> None:
        self.rows.zero_()
        self.rows[0].copy_(state)
