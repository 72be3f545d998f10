"""The bookkeeping of streams, graphs and generators, against a stand-in for `torch.cuda`."""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from lrpilot.tasks.randomness import PrivateRandomness
from lrpilot.trainees import graph
from lrpilot.trainees.graph import LANES, GraphedStep, lane_stream

GPU, ONE = torch.device("cuda", 0), torch.ones(1)


@dataclass(frozen=True)
class Stream:
    handle: object

    def wait_stream(self, other):
        pass


@pytest.fixture
def cuda(monkeypatch):
    """PyTorch's own `torch.cuda.graph` runs on top of it."""
    state = SimpleNamespace(stream=Stream("main"), capturing=False, fails=None, captured=[])
    turns = defaultdict(lambda: itertools.cycle(range(32)))

    class OnStream(contextlib.AbstractContextManager):
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.earlier, state.stream = state.stream, self.stream

        def __exit__(self, *error):
            state.stream = self.earlier

    class Graph:
        def __getattr__(self, name):
            return lambda *args, **kwargs: None

        def capture_begin(self, *args, **kwargs):
            state.capturing = True
            self.may_fail("begin")

        def capture_end(self):
            self.may_fail("end")
            state.capturing = False
            state.captured.append(state.stream)

        def may_fail(self, when):
            if state.fails == when:
                state.fails = None
                raise RuntimeError("operation failed during capture")

    stand_ins = {
        "Stream": lambda device=None, priority=0: Stream((priority, next(turns[priority]))),
        "CUDAGraph": Graph,
        "stream": OnStream,
        "current_stream": lambda device=None: state.stream,
    }
    for name in ("synchronize", "empty_cache", "get_sync_debug_mode", "set_sync_debug_mode"):
        stand_ins[name] = lambda *args: None
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", Stream("default"))
    monkeypatch.setattr(graph, "_streams", defaultdict(graph._Streams))
    return state


def captured():
    step = GraphedStep(GPU)
    for _ in range(3):
        assert step.run(torch.add, ONE, ONE) == 2
    return step


def test_each_live_graph_has_a_stream_of_its_own(cuda):
    live = [captured() for _ in range(64 - LANES)]
    lanes = {lane_stream(GPU, lane) for lane in range(100)}
    assert len({*cuda.captured, *lanes}) == 64
    with pytest.warns(UserWarning, match="every stream is in use"):
        assert captured().graph is None
    freed = live.pop(3).stream
    assert captured().graph is not None
    assert cuda.captured[-1] == freed


def test_graphs_that_come_and_go_reuse_one_stream(cuda):
    for _ in range(5):
        captured()
    assert len(set(cuda.captured)) == 1


@pytest.mark.parametrize("when", ["begin", "end"])
def test_a_failed_capture_leaves_the_stream_and_the_generator_as_they_were(cuda, when):
    cuda.fails = when
    with pytest.warns(UserWarning, match="operation failed.*runs eagerly"):
        step = captured()
    assert (cuda.stream, cuda.capturing, step.graph) == (Stream("main"), False, None)


@pytest.mark.parametrize("device", ["cuda:0", "cuda"])
def test_randomness_starts_cuda_and_covers_its_generator(device, monkeypatch):
    generator = torch.Generator()

    def start():
        monkeypatch.setattr(torch.cuda, "default_generators", (generator,))

    monkeypatch.setattr(torch.cuda, "default_generators", ())
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with PrivateRandomness(torch.device(device), 7).active():
        assert generator.initial_seed() == 7
    assert generator.initial_seed() != 7
