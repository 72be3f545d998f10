"""Runs a training step as a CUDA graph, or eagerly where that cannot be done."""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Step = Callable[[Tensor, Tensor], Tensor]
LANES = 8
_EAGER_STEPS = 2  # the first creates optimizer state and workspaces; the second shows any sync
_POOL = 32  # PyTorch deals out this many streams of each priority, and then the same ones again


class _Streams:
    """One device's. A graph holds the cuBLAS workspace of the stream that it was captured on, and
    PyTorch frees that workspace with the graph (pytorch/pytorch#193402). So none is shared.
    """

    def __init__(self) -> None:
        self.dealt: set[torch.cuda.Stream] = set()
        self.idle: list[torch.cuda.Stream] = []  # reused: each new one costs another workspace
        self.lanes: list[torch.cuda.Stream] = []

    def take(self, device: torch.device) -> torch.cuda.Stream | None:
        if self.idle:
            return self.idle.pop()
        for priority in [0] * _POOL + [-1] * _POOL:
            if (stream := torch.cuda.Stream(device, priority)) not in self.dealt:
                self.dealt.add(stream)
                return stream
        return None


_streams: dict[torch.device, Any] = defaultdict(_Streams)


def lane_stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    streams = _streams[device]
    streams.lanes = streams.lanes or [streams.take(device) for _ in range(LANES)]
    return streams.lanes[lane % LANES]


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
    """The warm-up steps are real ones, so capturing does not disturb the run."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.steps, self.failed = device, 0, False
        self.graph: torch.cuda.CUDAGraph | None = None
        lane_stream(device, 0)  # the lanes are served first
        self.stream = _streams[device].take(device)
        if self.stream is None:
            self._give_up("every stream is in use")
        else:
            weakref.finalize(self, _streams[device].idle.append, self.stream)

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
        mode, main = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step(batch, rates)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        main.wait_stream(self.stream)
        waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        if waits and self.steps == _EAGER_STEPS:
            self._give_up("the model waits for the GPU, as .item() does")
        return loss

    def _capture(self, step: Step, batch: Tensor, rates: Tensor) -> None:
        self.batch, self.rates, graph = batch.clone(), rates.clone(), torch.cuda.CUDAGraph()
        # `torch.cuda.graph` goes back to the caller's stream only if the capture succeeds.
        with torch.cuda.stream(self.stream):
            try:
                with torch.cuda.graph(graph, stream=self.stream):
                    self.loss = step(self.batch, self.rates)
            except RuntimeError as error:
                _end_generators_capture()
                self._give_up(str(error).partition("\n")[0])
            else:
                self.graph = graph

    def _give_up(self, reason: str) -> None:
        self.failed = True
        warnings.warn(
            f"The training step cannot be captured in a CUDA graph ({reason}). It runs eagerly, "
            "which is slower.",
            stacklevel=2,
        )


def _end_generators_capture() -> None:
    """After a failed capture the GPU's generator refuses to draw, until another one has ended."""
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        empty.capture_end()
