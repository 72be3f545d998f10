"""Starts processes quickly: each is forked from a server that has imported torch once.

The server has run no PyTorch code, so it holds no threads and no CUDA context to inherit.
"""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

_PR_SET_PDEATHSIG = 1
# No threads for NumPy. PyTorch's wait only briefly before they sleep: when a test runs beside the
# workers, there are more threads than cores.
_THREADING = {"OPENBLAS_NUM_THREADS": "1", "GOMP_SPINCOUNT": "10000"}
# Not lrpilot itself: the server may not find the copy that is running.
_PRELOADED = ["torch", "torch._dynamo", "torchvision", "gymnasium", "torch.multiprocessing"]


@contextlib.contextmanager
def _inheritance() -> Iterator[None]:
    """What must hold from a child's first instruction: no Ctrl-C, and `_THREADING`."""
    multiprocessing.resource_tracker.ensure_running()  # starting it would unblock the signal
    added = {name: value for name, value in _THREADING.items() if name not in os.environ}
    os.environ.update(added)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for name in added:
            del os.environ[name]


def forking_context(heavy: bool = True) -> Any:
    """Call it early: the server then imports beside the caller. `heavy` adds torchvision."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in _PRELOADED if heavy or name != "torchvision"])
    with _inheritance():
        multiprocessing.forkserver.ensure_running()
    return context


def resume_collecting() -> None:
    """After imports under `gc.disable()`, which spares them a third of their time."""
    gc.collect()
    gc.freeze()
    gc.enable()


def _die_with_parent() -> None:
    if sys.platform == "linux":  # the kernel's way also reaches a child that is stuck
        ask = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
        ask()
        # A DataLoader's workers would outlive the command, and then miss its temporary folder.
        os.register_at_fork(after_in_child=ask)

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def become_child(threads: int, variables: Mapping[str, str] | None = None) -> None:
    """`variables` are the parent's of now; the server has those of its own start."""
    import setproctitle
    import torch

    gc.freeze()  # a collection would copy every page that is shared with the server
    setproctitle.getproctitle()  # it finds the title's place from the environment as it first was
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    _die_with_parent()
    os.environ.update(variables or {})
    # A task's DataLoader starts its workers as it would in the user's own script.
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # a dead unit's moments decay into them, and they are slow
    torch.backends.cudnn.deterministic = True  # or seeds would not pair runs
