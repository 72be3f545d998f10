"""Digests of content, so that a stored run is reused only for the very same job."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lrpilot import __version__
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.user_code import users_source


def _chunks(value: Any) -> Iterator[Any]:
    if torch.is_tensor(value):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    elif isinstance(value, Mapping | list | tuple):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _chunks(part)
    elif hasattr(value, "__dict__"):  # a pickled tensor holds its address
        yield from _chunks(vars(value))
    else:
        yield pickle.dumps(value)


def digest(values: Iterable[Any]) -> str:
    running = hashlib.sha256(__version__.encode())
    for value in values:
        for chunk in _chunks(value):
            running.update(chunk)
    return running.hexdigest()[:20]


def fingerprint(task: BaseTask, seed: int) -> str:
    """Of the data, the first weights, the optimizer's groups, and the user's imported code."""
    model = task.new_model(seed)
    optimizer = task.optimizer_for(model)
    groups = [group["params"] for group in optimizer.param_groups]
    made = (model.state_dict(), groups, repr(optimizer), task.device.type, users_source())
    return digest([digest(task.content(seed)), made])
