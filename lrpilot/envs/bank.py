"""N episodes and the trainees behind them. The single and the vector environment both use it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrpilot.control.rules import Reading
from lrpilot.envs import PILOT
from lrpilot.envs.episode import DirectEpisode, Episode, LevelEpisode, env_spaces
from lrpilot.envs.options import EnvOptions, checked_options
from lrpilot.envs.tasks import find_device, make_task
from lrpilot.errors import UserError
from lrpilot.family import draw_task
from lrpilot.trainees.base import Trainees
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack
from lrpilot.trainees.task import Task


def to_host(groups: list[dict[str, Tensor]]) -> list[dict[str, np.ndarray]]:
    """Fetch all the tensors in one transfer: the only time that a decision waits for the device."""
    tensors = [tensor for group in groups for tensor in group.values()]
    if not tensors:
        return []
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))
    return [{key: next(parts).view(t.shape).numpy() for key, t in g.items()} for g in groups]


class Bank:
    def __init__(self, env_id: str, size: int, device: Any, keywords: dict[str, Any]) -> None:
        self.env_id, self.device = env_id, find_device(device)
        self.options = [checked_options(env_id, keywords)] * size
        self.spaces = env_spaces(env_id, self.options[0])
        self.episodes: dict[int, Episode] = {}
        self.seats: dict[int, tuple[Trainees, int]] = {}
        self.tasks: dict[EnvOptions, Task] = {}
        self._prepare(self.options[0])

    def _prepare(self, options: EnvOptions) -> None:
        """Load and try the task now, so that bad settings fail where they are given."""
        if not options.family and options not in self.tasks:
            task = make_task(options, self.device, options.max_steps, options.update_freq)
            self.tasks = {key: self.tasks[key] for key in self.tasks if key in self.options}
            self.tasks[options] = task

    def set_task(self, indices: Iterable[int], settings: dict[str, Any]) -> None:
        for i in indices:
            options = checked_options(self.env_id, dataclasses.asdict(self.options[i]) | settings)
            if env_spaces(self.env_id, options) != self.spaces:
                raise UserError("A new task cannot change the action space. Keep action_range.")
            self._prepare(options)
            self.options[i] = options

    def reset(self, rngs: Mapping[int, np.random.Generator]) -> None:
        """Start a new episode in the given slots. Equal generators give equal episodes."""
        seeds = {i: int(rng.integers(2**31)) for i, rng in rngs.items()}
        drawn: dict[int, Task] = {}
        unseated: dict[tuple[Task, EnvOptions], list[int]] = defaultdict(list)
        for i, seed in seeds.items():
            options = self.options[i]
            if options.family and seed not in drawn:
                drawn[seed] = draw_task(seed, self.device)
            task = drawn[seed] if options.family else self.tasks[options]
            if i in self.seats and self.seats[i][0].task is task:
                self.seats[i][0].reset(self.seats[i][1], seed)
            else:
                self.seats.pop(i, None)
                unseated[task, options].append(i)
            self.episodes[i] = (
                LevelEpisode(options, task)
                if self.env_id == PILOT
                else DirectEpisode(self.env_id, options, task, rngs[i])
            )
        for (task, options), slots in unseated.items():
            self._seat(task, options, {i: seeds[i] for i in slots})

        groups = self._groups(seeds)
        fetched = to_host([self._validate(trainees) for trainees in groups])
        for rows, arrays in zip(groups.values(), fetched, strict=True):
            for i, row in rows.items():
                self.episodes[i].start(Reading(**_validation(arrays, row)))

    def _seat(self, task: Task, options: EnvOptions, seeds: dict[int, int]) -> None:
        suits = task.stacks_well and options.fast and options.precision in ("auto", "fp32")
        if len(seeds) > 1 and (suits if options.stack is None else options.stack):
            stack = Stack(task, list(seeds.values()), graph=options.fast)
            self.seats |= {i: (stack, row) for row, i in enumerate(seeds)}
            return
        # Small networks gain nothing from autocast, and this way a stack equals a loop.
        small = options.precision == "auto" and (task.stacks_well or options.family)
        for i, seed in seeds.items():
            precision = "fp32" if small else options.precision
            self.seats[i] = (Trainee(task, seed, options.fast, precision), 0)

    def step(self, actions: Mapping[int, Any]) -> None:
        """Take one decision in the given slots. The others are left exactly as they are."""
        for i, action in actions.items():
            self.episodes[i].act(action)
        groups, results = self._groups(actions), []
        for trainees, rows in groups.items():
            rates: list[list[float]] = [[] for _ in range(trainees.size)]
            for i, row in rows.items():
                rates[row] = self.episodes[i].rule.window_rates()
            window = trainees.train(rates)
            results.append({"losses": window.losses, "sample": window.sample})
            if any(self.episodes[i].validates for i in rows):
                results[-1] |= self._validate(trainees)
        for (trainees, rows), arrays in zip(groups.items(), to_host(results), strict=True):
            for i, row in rows.items():
                episode = self.episodes[i]
                losses = arrays["losses"][row, : episode.rule.end - episode.rule.begin].tolist()
                validation = _validation(arrays, row) if episode.validates else {}
                reading = Reading(losses, arrays["sample"][row], trainees.stands_for, **validation)
                reading.network = trainees.network
                episode.finish_window(reading)

    def _groups(self, slots: Iterable[int]) -> dict[Trainees, dict[int, int]]:
        groups: dict[Trainees, dict[int, int]] = defaultdict(dict)
        for i in slots:
            trainees, row = self.seats[i]
            groups[trainees][i] = row
        return groups

    def _validate(self, trainees: Trainees) -> dict[str, Tensor]:
        result = trainees.evaluate(trainees.task.data.val)
        if self.env_id == PILOT:
            return {"val_loss": result.loss}
        predictions, weight = result.outputs.softmax(-1), trainees.output_weight()
        return {"val_loss": result.loss, "predictions": predictions, "output_weight": weight}

    def test(self) -> list[tuple[float, float]]:
        """Test loss and accuracy of every slot. This is the only reader of test data."""
        groups = self._groups(range(len(self.options)))
        results = {trainees: trainees.evaluate(trainees.task.data.test) for trainees in groups}
        return [
            (float(results[trainees].loss[row]), float(results[trainees].accuracy[row]))
            for _, (trainees, row) in sorted(self.seats.items())
        ]

    def close(self) -> None:
        self.seats.clear()
        self.episodes.clear()


def _validation(arrays: dict[str, np.ndarray], row: int) -> dict[str, Any]:
    extra = {key: arrays[key][row] for key in arrays if key in ("predictions", "output_weight")}
    return {"val_loss": float(arrays["val_loss"][row]), **extra}
