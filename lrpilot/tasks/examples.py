"""Data as tensors on the device, and the order in which a trainee meets it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lrpilot.data import Part, Splits, load_splits

_SHIFTS = 9  # a side; with the flip that makes AUGMENTATIONS ways to show an image
AUGMENTATIONS = 2 * _SHIFTS * _SHIFTS


@dataclass(frozen=True)
class Examples:
    """Inputs stay as they are stored, usually bytes, and are scaled a batch at a time."""

    x: Tensor
    y: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    def batch(self, index: Tensor, augmentation: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x = self.x.index_select(0, index)
        if augmentation is not None:
            pixels = _pixel_maps(x.shape[2], x.shape[3], x.device).index_select(0, augmentation)
            x = x.flatten(2).gather(2, pixels[:, None].expand(-1, x.shape[1], -1)).view_as(x)
        if self.scale is not None and self.shift is not None:
            x = x.float().mul_(self.scale).add_(self.shift)
        return x, self.y.index_select(0, index)


@functools.cache
def _pixel_maps(height: int, width: int, device: torch.device) -> Tensor:
    """For each shift (up to an eighth, edges mirrored) and flip, the source of every pixel."""

    def shifted(size: int) -> Tensor:
        offsets = torch.linspace(-size / 8, size / 8, _SHIFTS).round().long()
        return size - 1 - (size - 1 - (offsets[:, None] + torch.arange(size)).abs()).abs()

    rows, columns = shifted(height), shifted(width)
    columns = torch.cat([columns, columns.flip(1)])
    sources = rows[:, None, :, None] * width + columns[None, :, None, :]
    return sources.reshape(AUGMENTATIONS, -1).to(device, torch.long)


@dataclass(frozen=True)
class TaskData:
    """Integer targets are classes, scored by cross-entropy; others are scored by squared error."""

    train: Examples
    val: Examples
    test: Examples
    outputs: int
    summary: str = ""  # how the user's files were understood

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.x.shape[1:])


def example_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """One loss for each target."""
    if targets.is_floating_point():
        return F.mse_loss(outputs.float(), targets, reduction="none")
    flat = F.cross_entropy(outputs.float().flatten(0, -2), targets.flatten(), reduction="none")
    return flat.view_as(targets)


_resident: dict[tuple, TaskData] = {}
_MOST_RESIDENT = 4


def resident_data(
    dataset: str,
    data_dir: str | None,
    download: bool,
    val_size: int | None,
    device: torch.device,
    label_column: str | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    drop_columns: Sequence[str] | None = None,
) -> TaskData:
    """A data set on a device. Every environment of the process gets the same copy."""
    reading = (val_size, label_column, encoding, columns, drop_columns)
    splits = load_splits(dataset, data_dir, download, *reading)
    key = (splits.stamp, dataset, repr(reading), device)
    _resident[key] = _resident.pop(key) if key in _resident else _placed(splits, device)
    for oldest in list(_resident)[:-_MOST_RESIDENT]:
        del _resident[oldest]
    return _resident[key]


def _placed(splits: Splits, device: torch.device) -> TaskData:
    shape = (-1,) + (1,) * (splits.train.x.ndim - 2)
    scale = torch.tensor(1 / splits.std, dtype=torch.float32).view(shape).to(device)
    shift = torch.tensor(-splits.mean / splits.std, dtype=torch.float32).view(shape).to(device)

    def place(part: Part) -> Examples:
        x, y = (torch.from_numpy(array).to(device) for array in (part.x, part.y))
        return Examples(x, y, scale, shift)

    parts = place(splits.train), place(splits.val), place(splits.test)
    return TaskData(
        *parts, len(splits.classes), "" if splits.name == "fashion-mini" else splits.summary
    )


class BatchOrder:
    """Shuffled passes over the data, end to end, so that every batch is full."""

    def __init__(self, examples: int, batch_size: int, seed: int) -> None:
        self.examples, self.batch_size = examples, batch_size
        self.rng = np.random.default_rng(seed)
        self.queue = np.empty((2, 0), dtype=np.int64)

    def take(self, steps: int) -> np.ndarray:
        """[steps, 2, batch]: the examples, and the augmentation of each."""
        count = steps * self.batch_size
        passes = [self.queue]
        for _ in range(self.queue.shape[1], count, self.examples):
            order = self.rng.permutation(self.examples)
            passes.append(np.stack([order, self.rng.integers(AUGMENTATIONS, size=self.examples)]))
        queue = np.concatenate(passes, axis=1) if len(passes) > 1 else self.queue
        self.queue = queue[:, count:]
        return queue[:, :count].reshape(2, steps, self.batch_size).swapaxes(0, 1)
