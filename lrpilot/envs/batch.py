"""N episodes and the trainees behind them: the environments and the sweeps all run on it."""

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrpilot.control.controller import Controller
from lrpilot.control.features import Reading
from lrpilot.control.formulations import FORMULATIONS
from lrpilot.control.guards import Limits, Signals
from lrpilot.control.schedule import Controls
from lrpilot.envs.choosing import at_drawn_length, episode_seed, make_tasks, which_task
from lrpilot.envs.episode import DirectEpisode, Episode, LevelEpisode, env_spaces
from lrpilot.envs.options import EnvOptions, checked_options
from lrpilot.envs.returns import RewardScale
from lrpilot.errors import UserError
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.family.draw import draw_task, with_pilot
from lrpilot.tasks.making import find_device
from lrpilot.tasks.tensors import TensorTask
from lrpilot.trainees.average import WindowAverage
from lrpilot.trainees.base import Trainees, signals_from
from lrpilot.trainees.graph import side_by_side
from lrpilot.trainees.plain import PlainTrainee
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack
from lrpilot.watch.describe import describe, with_first_weights
from lrpilot.watch.probe import distances_from_start

Rows = dict[int, int]  # from a slot to its row among its trainees


def to_host(groups: list[dict[str, Tensor]]) -> list[dict[str, np.ndarray]]:
    """Fetch all the tensors in one transfer: the only time that a decision waits for the device."""
    tensors = [tensor for group in groups for tensor in group.values()]
    if not tensors:
        return []
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))
    return [{key: next(parts).view(t.shape).numpy() for key, t in g.items()} for g in groups]


class EpisodeBatch:
    def __init__(self, env_id: str, size: int, device: Any, keywords: dict[str, Any]) -> None:
        self.env_id, self.device = env_id, find_device(device)
        self.options = [checked_options(env_id, keywords)] * size
        self.spaces = env_spaces(env_id, self.options[0])
        self.direct = FORMULATIONS[env_id, "level"].kind == "direct"
        self._scales = weakref.WeakKeyDictionary[BaseTask, RewardScale]()
        self._averages = weakref.WeakKeyDictionary[Trainees, WindowAverage]()
        self.episodes: dict[int, Episode] = {}
        self.trainee_rows: dict[int, tuple[Trainees, int]] = {}
        self.tasks: dict[EnvOptions, list[BaseTask]] = {}
        # By slot: the resident trainees of the tasks that it is not playing now.
        self._parked: dict[tuple[int, BaseTask], tuple[Trainees, int]] = {}
        # The episodes of a group start alike, so what the last start cost is worth keeping.
        self._drawn: dict[tuple[int, EnvOptions], BaseTask] = {}
        self._first_readings: dict[tuple[Trainees, int], tuple[Reading, float]] = {}
        self._prepare(self.options[0])

    def _prepare(self, options: EnvOptions) -> None:
        """Load and try the task now, so that bad settings fail where they are given."""
        if not options.family and options not in self.tasks:
            tasks = make_tasks(options, self.device)
            self.tasks = {key: self.tasks[key] for key in self.tasks if key in self.options}
            self.tasks[options] = tasks

    def set_task(self, indices: Iterable[int], settings: dict[str, Any]) -> None:
        for i in indices:
            options = checked_options(self.env_id, vars(self.options[i]) | settings)
            if env_spaces(self.env_id, options) != self.spaces:
                raise UserError(
                    "A new task cannot change the action space. Keep action_range and controls."
                )
            self._prepare(options)
            self.options[i] = options

    def reset(
        self, rngs: Mapping[int, np.random.Generator], seeds: Mapping[int, int] | None = None
    ) -> None:
        """Start a new episode in the given slots. Equal generators give equal episodes."""
        if not (seeds := seeds or {i: episode_seed(rng) for i, rng in rngs.items()}):
            return
        self._drawn = {key: task for key, task in self._drawn.items() if key[0] in seeds.values()}
        new: dict[tuple[BaseTask, EnvOptions], dict[int, int]] = defaultdict(dict)
        for i, seed in seeds.items():
            options = self.options[i]
            tasks = [self._draw(seed, options)] if options.family else self.tasks[options]
            task = tasks[which_task(seed, len(tasks))]
            if (kept := self._take_trainee(i, task, tasks)) is not None:
                self.trainee_rows[i] = kept
                kept[0].restart(kept[1], seed)
            else:
                new[task, options][i] = seed
            scale = self._scales.setdefault(task, RewardScale(task))
            played = at_drawn_length(task, seed, options)
            kind = DirectEpisode if self.direct else LevelEpisode
            self.episodes[i] = kind(self.env_id, options, played, scale, rngs[i])
        for (task, options), their_seeds in new.items():
            self.trainee_rows |= _make_trainees(task, options, their_seeds)

        keys = {i: (self.trainee_rows[i][0], seed) for i, seed in seeds.items()}
        known = {
            key: self._first_readings[key] for key in keys.values() if key in self._first_readings
        }
        groups = self._groups(i for i in seeds if keys[i] not in known)
        fetched = self._on_device(groups, lambda trainees, rows: self._validate(trainees))
        for rows, arrays in zip(groups.values(), fetched, strict=True):
            for i, row in rows.items():
                known[keys[i]] = _validated(Reading(), arrays, row)
        self._first_readings = known
        for i, seed in seeds.items():
            _describe_first_weights(self.episodes[i].controller, self.trainee_rows[i][0], seed)
            self.episodes[i].start(*known[keys[i]])

    def _take_trainee(
        self, slot: int, task: BaseTask, among: list[BaseTask]
    ) -> tuple[Trainees, int] | None:
        """Empties the slot, and returns the trainee that it once had for this task, if any."""
        last = self.trainee_rows.pop(slot, None)
        if last is not None and (last[0].task is task or not isinstance(last[0], PlainTrainee)):
            self._parked[slot, last[0].task] = last
        self._parked = {k: v for k, v in self._parked.items() if k[0] != slot or k[1] in among}
        return self._parked.pop((slot, task), None)

    def _draw(self, seed: int, options: EnvOptions) -> BaseTask:
        if (seed, options) not in self._drawn:
            task = draw_task(seed, self.device, options.download)
            task = with_pilot(task) if options.trainee_optimizer == "pilot" else task
            self._drawn[seed, options] = dataclasses.replace(
                task, steps=options.steps or task.steps
            )
        return self._drawn[seed, options]

    def step(self, actions: Mapping[int, Any]) -> None:
        """Take one decision in the given slots. The others are left exactly as they are."""
        for i, action in actions.items():
            self.episodes[i].act(action)
        slots = list(actions)
        while slots:
            groups = self._groups(slots)
            fetched = self._on_device(groups, self._train)
            for (trainees, rows), arrays in zip(groups.items(), fetched, strict=True):
                told = self._validation_steps(rows)
                for i, row in rows.items():
                    _finish_window(self.episodes[i], trainees, row, arrays, told)
            slots = [i for i in slots if self.episodes[i].waiting]

    def _validation_steps(self, rows: Rows) -> list[int]:
        return sorted({step for i in rows for step in self.episodes[i].validation_steps})

    def _train(self, trainees: Trainees, rows: Rows) -> dict[str, Tensor]:
        controllers = {row: self.episodes[i].controller for i, row in rows.items()}
        pilot, by_row = trainees.pilot, list(map(controllers.get, range(trainees.size)))

        def set_limits() -> None:
            measures = any(each.alarm or each.band for each in controllers.values())
            limits = [Limits() if each is None else each.limits() for each in by_row]
            trainees.limits = limits if measures else None

        def guard(signals: list[Signals]) -> dict[int, list[Controls]]:
            plans = {}
            for row in (row for row, each in controllers.items() if each.step < each.schedule.end):
                controller, events = controllers[row], len(controllers[row].history)
                blew_up = controller.update([signals[row]])
                if pilot is not None:
                    pilot.recover(blew_up, controller.not_finite_in_a_row, controller.may_go_back)
                if len(controller.history) > events:
                    plans[row] = controller.plan()
            set_limits()
            return plans

        set_limits()
        # A GPU is not held up for the guard: there a back-off comes at the window's end.
        guarded = not trainees.on_cuda and trainees.limits is not None
        guarded |= pilot is not None
        plans = [[] if each is None else each.plan() for each in by_row]
        window = trainees.train(plans, guard if guarded else None, self._validation_steps(rows))
        return vars(window) | self._score_window(trainees, [self.episodes[i] for i in rows])

    def _score_window(self, trainees: Trainees, episodes: list[Episode]) -> dict[str, Tensor]:
        if episodes[0].options.stretches > 1 and not any(
            e.schedule.in_last_window for e in episodes
        ):
            if trainees not in self._averages or any(e.schedule.decision == 1 for e in episodes):
                self._averages[trainees] = WindowAverage(trainees.model_tensors())
            self._averages[trainees].add()
            if any(episode.ends_stretch for episode in episodes):
                with self._averages[trainees].in_place():
                    return self._validate(trainees)
        return self._validate(trainees) if any(e.validates for e in episodes) else {}

    def _on_device(
        self, groups: dict[Trainees, Rows], work: Callable[[Trainees, Rows], dict[str, Tensor]]
    ) -> list[dict[str, np.ndarray]]:
        jobs = [(t.lane, functools.partial(work, t, rows)) for t, rows in groups.items()]
        return to_host(side_by_side(self.device, jobs))

    def _groups(self, slots: Iterable[int]) -> dict[Trainees, Rows]:
        groups: dict[Trainees, Rows] = defaultdict(dict)
        for i in slots:
            trainees, row = self.trainee_rows[i]
            groups[trainees][i] = row
        return groups

    def _validate(self, trainees: Trainees) -> dict[str, Tensor]:
        result = trainees.score("val")
        found = {"val_loss": result.loss, "objective": result.objective}
        if not self.direct:
            return found
        predictions, weight = result.outputs.softmax(-1), trainees.output_weight()
        return found | {"predictions": predictions, "output_weight": weight}

    def test(self) -> list[tuple[float, float]]:
        """Test loss and accuracy of every slot. This is the only reader of test data."""
        results = {group: group.score("test") for group in self._groups(range(len(self.options)))}
        return [
            (float(results[trainees].loss[row]), float(results[trainees].accuracy[row]))
            for _, (trainees, row) in sorted(self.trainee_rows.items())
        ]

    def close(self) -> None:
        for trainees, _ in self.trainee_rows.values():
            trainees.close()
        self._parked.clear()
        for held in (self.trainee_rows, self.episodes, self._drawn, self._first_readings):
            held.clear()


def _precision(task: TensorTask, options: EnvOptions) -> str:
    if options.precision != "auto":
        return options.precision
    if task.stacks_well or options.family:
        return "fp32"  # small networks gain nothing from autocast, and so a stack equals a loop
    # Programs that ask for the level alone rely on float32 from the CPU.
    gains = options.fast and options.controls == "all" and options.task is None
    if gains and task.device.type == "cpu" and options.architecture.startswith("resnet"):
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "auto"


def _make_trainees(
    task: BaseTask, options: EnvOptions, seeds: dict[int, int]
) -> dict[int, tuple[Trainees, int]]:
    if not (isinstance(task, TensorTask) and task.resident):
        return {i: (PlainTrainee(task, seed), 0) for i, seed in seeds.items()}
    is_pilot = task.optimizer.name == "pilot"
    suits = task.stacks_well and options.fast and options.precision in ("auto", "fp32")
    if len(seeds) > 1 and (suits if options.stack is None else options.stack) and not is_pilot:
        stack = Stack(task, list(seeds.values()), graph=options.fast)
        return {i: (stack, row) for row, i in enumerate(seeds)}
    level_only = options.controls == "level" and not is_pilot
    settings = (options.fast, _precision(task, options), level_only)
    # Graphs that run at once would race for the GPU's one random generator.
    lanes = {i: 0 if task.draws_randomness else i for i in seeds}
    return {i: (Trainee(task, seed, *settings, lanes[i]), 0) for i, seed in seeds.items()}


def _describe_first_weights(controller: Controller, trainees: Trainees, seed: int) -> None:
    """The task's traits are of another seed's weights. Pilot's decay depends on their size."""
    if isinstance(trainees, PlainTrainee):
        controller.set_traits(with_first_weights(controller.schedule.traits, trainees.optimizer))
    elif trainees.pilot is not None:  # by the stock model, which the trainee may have rewritten
        controller.set_traits(describe(trainees.task.optimizer_for(trainees.task.new_model(seed))))


def _validated(reading: Reading, arrays: dict[str, np.ndarray], row: int) -> tuple[Reading, float]:
    extra = {key: arrays[key][row] for key in arrays if key in ("predictions", "output_weight")}
    reading = dataclasses.replace(reading, val_loss=float(arrays["val_loss"][row]), **extra)
    return reading, float(arrays["objective"][row])


def _finish_window(
    episode: Episode, trainees: Trainees, row: int, arrays: dict[str, np.ndarray], told: list[int]
) -> None:
    """`told` are the steps after which any of these trainees' rows was validated."""
    controller, sample = episode.controller, arrays["sample"][row]
    if unseen := controller.schedule.end - controller.step:
        losses, rest = (arrays[key][row, :unseen].tolist() for key in ("losses", "measures"))
        controller.update(list(map(signals_from, losses, rest)), unseen)
    episode.observe_validations(dict(zip(told, arrays["validations"][row].tolist(), strict=True)))
    reading, objective = trainees.plan.reading(sample), None
    if (pilot := trainees.pilot) is not None:
        controller.set_traits(pilot.updated_traits(controller.schedule.traits))
        reading.distances = distances_from_start(pilot)
    if episode.validates:
        reading, objective = _validated(reading, arrays, row)
    reading.has_gradient = bool(sample[2].any()) or trainees.has_gradient(row)
    episode.finish_window(reading, objective)
    if episode.done:
        trainees.close()
