"""Runs a training step as a CUDA graph, or eagerly where that cannot be done."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor], Tensor]
_EAGER_STEPS = 2  # the first creates optimizer state and workspaces; the second shows any sync


class GraphedStep:
    """The warm-up steps are real ones, so capturing does not disturb the run."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.steps, self.failed = device, 0, False
        self.graph: torch.cuda.CUDAGraph | None = None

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
        # One side stream a device: cuBLAS keeps a workspace for every stream that it has seen.
        if self.device not in _SIDE_STREAMS:
            _SIDE_STREAMS[self.device] = torch.cuda.Stream(self.device)
        return torch.cuda.current_stream(self.device), _SIDE_STREAMS[self.device]

    def _give_up(self, reason: str) -> None:
        self.failed = True
        warnings.warn(
            f"The training step cannot be captured in a CUDA graph ({reason}). It runs eagerly, "
            "which is slower.",
            stacklevel=2,
        )


_SIDE_STREAMS: dict[torch.device, torch.cuda.Stream] = {}
