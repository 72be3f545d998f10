"""Pilot on two real gloo ranks. They start once, and each test reads what they recorded."""

import datetime
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pilot_runs import STEPS, Run, assert_same, fitted, in_type, pretrained, with_batch_norm
from scheduler_runs import network, through_a_file
from stored_runs import FILES, STOP, Half, gathered, sharded, state_of, validated
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from lrpilot.errors import UserError
from lrpilot.watch.probe import distances_from_start


class Uneven(Run):
    """Batches so unlike that each rank alone would afford other ranks of whitening."""

    def batch(self):
        return [part.repeat(1 + 31 * dist.get_rank(), 1) for part in super().batch()]


def precise():
    """Whitening magnifies rounding errors."""
    return in_type(torch.float64)


WAYS = ("folder", "full", "broadcast")


def load(run, way, source):
    """`source` is a folder of shards, or a full state."""
    options = StateDictOptions(way != "folder", broadcast_from_rank0=way == "broadcast")
    if way == "folder":
        dcp.load(state := state_of(run), checkpoint_id=source)
    elif way == "broadcast" and dist.get_rank():
        state = {"m": {}, "o": {}}
    else:
        state = through_a_file(source)
    set_model_state_dict(run.model, state["m"], options=options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        set_optimizer_state_dict(run.model, run.optimizer, state["o"], options=options)
    run.taken, run.said = STOP, [str(each.message) for each in said if "ilot" in str(each.message)]
    return run


def saved(run, way, folder):
    if way != "folder":
        return state_of(run, full_state_dict=True)
    dcp.save(state_of(run), checkpoint_id=folder)
    return folder


def going_on(run):
    """Its next weights, its last ones after worse validations, and its warnings."""
    following = gathered(run.run(1))
    validated(run, STOP + 2).optimizer.finish()
    return following, gathered(run), run.said


def resumes(folder):
    seen = {}
    for build, blank in ((network, pretrained), (pretrained, network)):
        name, run = build.__name__, Half(sharded(build())).run(STOP)
        for way in WAYS:
            other = load(Half(sharded(blank())), way, saved(run, way, folder / name))
            seen[name, way] = gathered(other.run())
        seen[name] = gathered(run.run())

    run = validated(Half(sharded(network()), keep_best=True), 3)
    seen["third"] = gathered(run)
    validated(run, STOP)
    old = torch.load(folder / "old" / "full.pt", weights_only=True)
    for way in WAYS:
        source = saved(run, way, folder / "best")
        for keep_best in (True, False):
            new = Half(sharded(network()), keep_best=keep_best)
            seen["new", way, keep_best] = going_on(load(new, way, source))
            new = Half(sharded(network()), keep_best=keep_best)
            origin = folder / "old" / "shards" if way == "folder" else old
            seen["old", way, keep_best] = going_on(load(new, way, origin))

    run.held_out()  # after which FSDP2 holds the whole weights
    state, new = run.optimizer.state_dict(), Half(sharded(network()))
    new.held_out()
    new.optimizer.load_state_dict(state)
    new.taken = STOP
    seen["after a validation"] = gathered(validated(new, STEPS))
    seen["eighth"] = gathered(run.run(1))
    return seen | {"stored": {key: old[key] for key in ("next", "best")}}


def stopped_early(model, losses):
    """A loss of None is not handed over."""
    run, seen = Half(model, keep_best=True), []
    for loss in losses:
        seen.append(gathered(run.run(4)))
        if loss is not None:
            run.optimizer.observe_validation(loss)
    run.optimizer.finish()
    return seen, gathered(run)


def gloo_rank(rank, folder):
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    seen = resumes(folder) | {"fsdp": gathered(Half(sharded(precise())).run())}
    seen["ddp"] = gathered(Half(DistributedDataParallel(precise())).run())
    seen["tuning"] = gathered(Half(DistributedDataParallel(fitted())).run())
    seen["distances"] = [
        torch.tensor(distances_from_start(run.run(3).optimizer)).sort(0).values
        for run in (Half(sharded(pretrained())), Run(pretrained(), process_group=False))
    ]
    torch.manual_seed(rank)
    wide = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 1))
    uneven = Uneven(wide, 10, steps_per_epoch=2)
    uneven.model = DistributedDataParallel(wide)
    seen["uneven"] = gathered(uneven.run())
    seen["best"] = stopped_early(sharded(network()), [1.0, 2.0, 3.0])
    seen["sharded dissent"] = stopped_early(sharded(network()), [1.0 + 2 * rank, 1.5, 3.0])
    seen["dissent"] = stopped_early(DistributedDataParallel(network()), [2.0 - rank, 1.5, 3.0])
    for name, losses in (("early", [1.0, 2.0, 3.0]), ("to the end", [1.0, 2, 3, 4, 5, 6])):
        losses = [None] * len(losses) if rank else losses
        seen["rank 0", name] = stopped_early(DistributedDataParallel(with_batch_norm()), losses)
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
    shutil.unpack_archive(FILES / "pilot-state-1-sharded.zip", folder / "old")
    torch.multiprocessing.spawn(gloo_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("name", "build"),
    [("ddp", precise), ("tuning", fitted), ("fsdp", precise), ("pretrained", pretrained)],
)
def test_ddp_and_fsdp2_equal_one_process(ranks, name, build):
    assert_same(ranks[0][name], ranks[1][name])
    assert_same(ranks[0][name], Run(build()).run().model, 1e-3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["network", "pretrained"])
def test_shards_resume_exactly_into_other_first_weights(ranks, name, way):
    assert_same(ranks[1][name, way], ranks[1][name])


@pytest.mark.parametrize("keep_best", [True, False])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("age", ["new", "old"])
def test_shards_resume_with_their_best_weights(ranks, age, way, keep_best):
    """From a folder, torch loads only the keys that the new optimizer has."""
    for seen in ranks:
        following, last, said = seen[age, way, keep_best]
        then = seen["stored"] if age == "old" else {"next": seen["eighth"], "best": seen["third"]}
        assert_same(following, then["next"], 1e-5 * (age == "old"))
        if way == "folder" and not keep_best:
            assert ["keep_best=True" in message for message in said] == [True]
        else:
            assert_same(last, then["best"])
            assert not said


def test_shards_are_saved_and_loaded_straight_after_a_validation(ranks):
    assert_same(ranks[1]["after a validation"], ranks[1]["third"])


def test_ranks_stay_identical_whatever_their_batches_and_first_weights(ranks):
    assert_same(ranks[0]["uneven"], ranks[1]["uneven"])


@pytest.mark.parametrize(("name", "best"), [("best", 0), ("sharded dissent", 1), ("dissent", 0)])
def test_all_ranks_end_on_the_same_best_weights(ranks, name, best):
    """Shards go by the mean of the ranks' losses, and replicas by the lowest."""
    for seen, kept in (rank[name] for rank in ranks):
        assert_same(kept, seen[best])


@pytest.mark.parametrize("name", ["early", "to the end"])
def test_if_only_rank_0_validates_all_get_its_best_weights_and_buffers(ranks, name):
    for rank in ranks:
        assert_same(rank["rank 0", name][1], ranks[0]["rank 0", name][0][0])


def test_a_model_for_each_rank_is_steered_alone_though_they_start_alike(ranks):
    assert_same(*ranks[1]["apart"])


def test_the_distance_from_the_start_is_that_of_all_the_shards(ranks):
    for seen in ranks:
        torch.testing.assert_close(*seen["distances"], rtol=0.01, atol=0)
