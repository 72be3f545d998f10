"""Pilot on two real gloo ranks. They start once, and each test reads what they recorded."""

import datetime

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pilot_runs import Run, assert_same, pretrained
from scheduler_runs import network
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from lrpilot.errors import UserError
from lrpilot.optim.shards import whole


class Half(Run):
    """This rank's half of each batch."""

    def batch(self):
        return [part.chunk(2)[dist.get_rank()] for part in super().batch()]


class Uneven(Run):
    """Batches so unlike that each rank alone would afford other ranks of whitening."""

    def batch(self):
        return [part.repeat(1 + 31 * dist.get_rank(), 1) for part in super().batch()]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(run):
    return {name: whole(value).clone() for name, value in run.model.state_dict().items()}


def resumed(build, blank, folder):
    def state_of(run):
        return dict(zip("mo", get_state_dict(run.model, run.optimizer), strict=True))

    first, second = Half(sharded(build())).run(7), Half(sharded(blank()))
    dcp.save(state_of(first), checkpoint_id=folder)
    dcp.load(state := state_of(second), checkpoint_id=folder)
    parts = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
    set_state_dict(second.model, second.optimizer, **parts)
    second.taken = 7
    return gathered(second.run())


def stopped_early(model, losses):
    run, seen = Half(model), []
    for loss in losses:
        seen.append(run.run(4).held_out())
        run.optimizer.observe_validation(loss)
    run.optimizer.finish()
    return seen, run.held_out()


def gloo_rank(rank, folder):
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    seen = {"ddp": gathered(Half(DistributedDataParallel(network())).run())}
    for build, blank in ((network, pretrained), (pretrained, network)):
        seen[build.__name__] = gathered(Half(sharded(build())).run())
        seen[build.__name__, "resumed"] = resumed(build, blank, folder / build.__name__)
    torch.manual_seed(rank)
    wide = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 1))
    uneven = Uneven(wide, 10, steps_per_epoch=2)
    uneven.model = DistributedDataParallel(wide)
    seen["uneven"] = gathered(uneven.run())
    seen["best"] = stopped_early(sharded(network()), [1.0, 2.0, 3.0])
    seen["dissent"] = stopped_early(DistributedDataParallel(network()), [1.0 + rank, 1.5, 3.0])
    seen["apart"] = gathered(Half().run()), gathered(Half(process_group=False).run())
    too_early = Half()
    sharded(too_early.model)
    with pytest.raises(UserError, match="Build Pilot after fully_shard"):
        too_early.run(1)
    torch.save(seen, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(gloo_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("name", "build"), [("ddp", network), ("network", network), ("pretrained", pretrained)]
)
def test_ddp_and_fsdp2_equal_one_process(ranks, name, build):
    assert_same(ranks[0][name], ranks[1][name])
    assert_same(ranks[0][name], Run(build()).run().model, 1e-3)


@pytest.mark.parametrize("name", ["network", "pretrained"])
def test_shards_resume_exactly_into_other_first_weights(ranks, name):
    assert_same(ranks[1][name, "resumed"], ranks[1][name])


def test_ranks_stay_identical_whatever_their_batches_and_first_weights(ranks):
    assert_same(ranks[0]["uneven"], ranks[1]["uneven"])


def test_the_best_weights_count_only_if_all_ranks_agree_on_them(ranks):
    seen, kept = ranks[0]["best"]
    assert kept == seen[0]
    seen, kept = ranks[0]["dissent"]
    assert kept == ranks[1]["dissent"][1] not in seen


def test_a_model_for_each_rank_is_steered_alone_though_they_start_alike(ranks):
    assert_same(*ranks[1]["apart"])
