"""What this machine has to offer."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

_PROCESS_BYTES = 1.5 * 2**30
_MOST_WORKERS = 16  # beyond this, gradients are too stale to be a safe default
_WORKERS_A_GPU = 2


def cores() -> int:
    """Those that this process may use, a container's quota included."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(1, quota // period))
    return count


def threads_each(processes: int) -> int:
    """An equal share of the cores, or less if OMP_NUM_THREADS says so."""
    share, asked = max(1, cores() // processes), os.environ.get("OMP_NUM_THREADS", "")
    return min(share, int(asked) or share) if asked.isdigit() else share


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()  # opens no context


def use_device(gpu_id: int) -> str:
    """Make a GPU this process's own before anything can open a context on GPU 0."""
    import torch

    if gpu_id < 0:
        return "cpu"
    torch.cuda.set_device(gpu_id)
    return f"cuda:{gpu_id}"


def default_gpu_ids() -> tuple[int, ...]:
    return (0,) if _gpu_count() else (-1,)


def default_workers(gpu_ids: Sequence[int]) -> int:
    fit = int(_free_memory() / _PROCESS_BYTES) - 2  # the parent and the test process
    wanted = _MOST_WORKERS if min(gpu_ids) < 0 else _WORKERS_A_GPU * len(gpu_ids)
    return max(1, min(cores(), fit, wanted))


def default_num_envs(gpu_id: int) -> int:
    """Pairs of trainees for one worker: ResNet18 on small images keeps about 16 processors busy."""
    import torch

    if gpu_id >= _gpu_count():
        return 1
    card = torch.cuda.get_device_properties(gpu_id)
    fit = min(card.multi_processor_count // 16, card.total_memory // 2**31) // _WORKERS_A_GPU
    return min(fit, 8) // 2 * 2 or 1


def gpu_problems(gpu_ids: Sequence[int]) -> list[str]:
    count = _gpu_count() if max(gpu_ids) >= 0 else 0
    bad = [str(i) for i in gpu_ids if not -1 <= i < count]
    cure = f"Use 0 to {count - 1}, or -1 for the CPU." if count else "Use -1 for the CPU."
    return [f"--gpu-ids has {', '.join(bad)}, but PyTorch sees {count} GPUs. {cure}"] if bad else []
