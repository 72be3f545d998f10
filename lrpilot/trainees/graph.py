"""Runs a training step as a CUDA graph, or eagerly where that cannot be done."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Step = Callable[[Tensor, Tensor], Tensor]
_EAGER_STEPS = 2  # the first creates optimizer state and workspaces; the second shows any sync


@functools.cache
def lane_stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """Reused, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def side_by_side(device: torch.device, jobs: Sequence[tuple[int, Callable[[], T]]]) -> list[T]:
    """Launch each job on its lane's stream. What is launched afterwards waits for all of them."""
    lanes = {lane for lane, _ in jobs}
    if device.type != "cuda" or len(lanes) < 2:
        return [job() for _, job in jobs]
    main, results = torch.cuda.current_stream(device), []
    for lane, job in jobs:
        lane_stream(device, lane).wait_stream(main)
        with torch.cuda.stream(lane_stream(device, lane)):
            results.append(job())
    for lane in lanes:  # only now, or each lane would wait for the one before it
        main.wait_stream(lane_stream(device, lane))
    return results


class GraphedStep:
    """The warm-up steps are real ones, so capturing does not disturb the run.

    Graphs that are replayed at the same time must be of different lanes: those that were captured
    on one stream share cuBLAS's workspace.
    """

    def __init__(self, device: torch.device, lane: int = 0) -> None:
        self.device, self.lane, self.steps, self.failed = device, lane, 0, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def anew(self) -> "GraphedStep":
        return type(self)(self.device, self.lane)

    def run(self, step: Step, batch: Tensor, rates: Tensor) -> Tensor:
        if self.graph is None and not self.failed:
            self.steps += 1
            if self.steps <= _EAGER_STEPS:
                return self._warm_up(step, batch, rates)
            self._capture(step, batch, rates)
        if self.graph is None:
            return step(batch, rates)
        self.batch.copy_(batch)
        self.rates.copy_(rates)
        self.graph.replay()
        return self.loss

    def _warm_up(self, step: Step, batch: Tensor, rates: Tensor) -> Tensor:
        mode, main, side = torch.cuda.get_sync_debug_mode(), *self._streams()
        side.wait_stream(main)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(side):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step(batch, rates)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        main.wait_stream(side)
        waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        if waits and self.steps == _EAGER_STEPS:
            self._give_up("the model waits for the GPU, as .item() does")
        return loss

    def _capture(self, step: Step, batch: Tensor, rates: Tensor) -> None:
        self.batch, self.rates, graph = batch.clone(), rates.clone(), torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._streams()[1]):
                self.loss = step(self.batch, self.rates)
        except RuntimeError as error:
            self._give_up(str(error).splitlines()[0])
        else:
            self.graph = graph

    def _streams(self) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
        return torch.cuda.current_stream(self.device), lane_stream(self.device, self.lane)

    def _give_up(self, reason: str) -> None:
        self.failed = True
        warnings.warn(
            f"The training step cannot be captured in a CUDA graph ({reason}). It runs eagerly, "
            "which is slower.",
            stacklevel=2,
        )
