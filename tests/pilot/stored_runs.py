"""The runs whose states are in tests/files.

`python tests/pilot/stored_runs.py` stores them in the format of the lrpilot that is on PYTHONPATH,
where tests/ must be too. Format 1 is that of commit a03974b.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pilot_runs import Run, weights_of, with_a_teacher
from scheduler_runs import network
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from lrpilot.optim import stored
from lrpilot.optim.shards import whole

FILES = Path(__file__).parents[1] / "files"
STOP = 7


class Half(Run):
    """This rank's half of each batch."""

    def batch(self):
        return [part.chunk(2)[dist.get_rank()] for part in super().batch()]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(run):
    return {name: whole(value).clone() for name, value in run.model.state_dict().items()}


def state_of(run, **options):
    states = get_state_dict(run.model, run.optimizer, options=StateDictOptions(**options))
    return dict(zip("mo", states, strict=True))


def validated(run, until):
    """Every third step, and each time worse."""
    while run.taken < until:
        if run.run(1).taken % 3 == 0:
            run.optimizer.observe_validation(float(run.taken))
    return run


def store_whole(path, options):
    run = validated(Run(with_a_teacher(), **options), 3)
    state = {"best": weights_of(run.model), "model": weights_of(validated(run, STOP).model)}
    state["events"] = [row["step"] for row in run.optimizer.history]
    state["next"] = weights_of(validated(Run(with_a_teacher(), **options), STOP + 1).model)
    torch.save(state | {"optimizer": run.optimizer.state_dict()}, path)


def store_shards(rank, folder, options):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    run = validated(Half(sharded(network()), **options), 3)
    more = {"best": gathered(run)}
    more["next"] = gathered(validated(Half(sharded(network()), **options), STOP + 1))
    dcp.save(state_of(validated(run, STOP)), checkpoint_id=folder / "kept" / "shards")
    state = state_of(run, full_state_dict=True, cpu_offload=True)
    if rank == 0:
        torch.save(state | more, folder / "kept" / "full.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    number = getattr(stored, "FORMAT", 1)
    options = {"checkpoint": FILES / "pilot-format-4.dat"}  # a small controller, for small files
    options |= {"keep_best": True} if number > 1 else {}
    store_whole(FILES / f"pilot-state-{number}.pt", options)
    if number == 1:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(store_shards, (Path(folder), options), nprocs=2)
            shutil.make_archive(FILES / "pilot-state-1-sharded", "zip", f"{folder}/kept")
