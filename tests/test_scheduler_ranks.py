"""PilotLR on two real gloo ranks. They start once, and each test reads what they recorded."""

import contextlib
import copy
import datetime
import os
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from scheduler_runs import Run, assert_close, batch, network
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, init_device_mesh

from lrpilot import param_groups
from lrpilot.control.stored import check_state

STEPS = 30
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Half(Run):
    """This rank's half of each batch."""

    def loss(self):
        x, y = (part.chunk(2)[dist.get_rank()] for part in batch(self.taken))
        return F.mse_loss(self.model(x), y)


def ddp(**options):
    model = nn.parallel.DistributedDataParallel(network())
    return Half(steps=STEPS, model=model, groups=lambda m: param_groups(m.module), **options)


def fsdp(**options):
    model, mesh = network(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return Half(steps=STEPS, model=fully_shard(model, mesh=mesh), **options)


def resumed(build, folder, stop):
    """Through torch.distributed.checkpoint, whose first `get_state_dict` takes a dummy step."""

    def state_of(run):
        model, optimizer = get_state_dict(run.model, run.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": run.scheduler}

    first, second = build().run(stop), build()
    dcp.save(state_of(first), checkpoint_id=folder)
    dcp.load(state := state_of(second), checkpoint_id=folder)
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    second.taken = stop
    return first.rates + second.run(STEPS - stop).rates


def watched(run):
    """Its rates, and the most values that the scheduler sent at once."""
    sizes, all_reduce = [0], dist.all_reduce

    def counting(tensor, **options):
        sizes.append(tensor.numel())
        return all_reduce(tensor, **options)

    gathers = mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("gathered"))
    with gathers, mock.patch.object(dist, "all_reduce", counting):
        return run.run(STEPS).rates, max(sizes)


def uneven(rank, options, joins=((4, 9), (8, 2), (3, 3))):
    """Each rank runs out first once. The replicas must be equal at the end."""
    run, rates = ddp(make=torch.optim.SGD, **options), {}
    for lengths in joins:
        with run.model.join():
            for _ in range(lengths[rank]):
                step = run.scheduler.last_epoch
                rates[step] = run.run(1).rates[-1]
    run.run(3)
    return rates, run.rates[-3:], run.scheduler.last_epoch, run.held_out()


def after_a_join(**options):
    """The steps, the ranks that can be waited for, and whether a copy of the model is clean."""
    run = ddp()
    with contextlib.suppress(RuntimeError), run.model.join(**options):
        run.run(3 + dist.get_rank() * options.get("throw_on_early_termination", 0))
    run.run(1)
    copied = vars(copy.deepcopy(run.model))
    clean = all(not type(value).__module__.startswith("lrpilot") for value in copied.values())
    return run.scheduler.last_epoch, run.scheduler._ranks.gathered(dist.get_rank()), clean


def one_sided(rank, options):
    run = ddp(**options)

    def report(loss):
        if rank == 1:
            run.scheduler.observe_validation(float(run.taken))
        run.scheduler.step(loss if rank == 1 else None)

    run.report = report
    run.run(STEPS)
    history = run.scheduler.history
    given = [row.pop("val_loss") for row in history]  # a rank lists those that it was given
    heeded = check_state(run.scheduler.state_dict())["controller"]["validation"]
    return (run.rates, history, heeded), given


class Averaged(Half):
    """Shares its weights with no DDP model to show for it."""

    def optimize(self):
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        for weight in self.model.parameters():
            dist.all_reduce(weight.grad.div_(2))
        self.optimizer.step()
        return loss


def sharing(rank):
    """Each way for ranks to share weights, or not to, in a row."""
    seen = {}
    model = nn.parallel.DistributedDataParallel(network())
    with model.join():
        inside = Half(steps=STEPS, model=model, groups=nn.Module.parameters).run(2 + 3 * rank)
    seen["built inside a join"] = inside.scheduler.last_epoch, inside.run(2).rates[-2:]
    seen["only one"] = Run(steps=STEPS).run(STEPS).rates if rank == 0 else None
    dist.barrier()
    own = Half(steps=STEPS - 9 * rank).run(STEPS - 9 * rank)
    told = Half(steps=STEPS - 9 * rank, process_group=False).run(STEPS - 9 * rank)
    seen["a model each"] = own.rates, told.rates
    seen["the same start"] = Half(steps=STEPS).run(STEPS).rates
    model = nn.parallel.DistributedDataParallel(network())
    if rank == 0:
        Half(steps=STEPS, model=model, groups=nn.Module.parameters).run(3)
    for x, _ in map(batch, range(3 * rank)):
        model(x).sum().backward()
    dist.barrier()
    seen["averaged"] = Averaged(steps=STEPS).run(STEPS).rates
    seen["told to"] = Half(steps=STEPS, process_group=dist.group.WORLD).run(STEPS).rates
    seen["told not to"] = ddp(process_group=False).run(STEPS).rates
    return seen


def gloo_rank(rank, folder, controllers):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    classes = [dict(vars(kind)) for kind in (Join, nn.parallel.DistributedDataParallel)]
    seen = sharing(rank)
    seen["no input"] = [uneven(rank, {}, joins) for joins in ([(0, 4)], [(3, 0), (2, 4)])]
    seen["after a join"] = after_a_join(), after_a_join(throw_on_early_termination=True)
    for rule, options in controllers.items():
        for name, build in (("ddp", ddp), ("fsdp", fsdp)):
            seen[rule, name] = watched(build(**options))
            seen[rule, name, "resumed"] = resumed(
                partial(build, **options), folder / f"{rule}-{name}", 11
            )
        zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, **SGD.keywords)
        seen[rule, "zero"] = ddp(make=zero, **options).run(STEPS).rates
        seen[rule, "one-sided"] = one_sided(rank, options)
        seen[rule, "join"] = uneven(rank, options)
    now = vars(Join), vars(nn.parallel.DistributedDataParallel)
    seen["patched"] = [k for a, b in zip(classes, now, strict=True) for k in a if a[k] is not b[k]]
    seen["hooks"] = len(nn.modules.module._global_forward_pre_hooks)
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads, which device meshes keep alive, can abort an orderly exit


@pytest.fixture(scope="module")
def controllers(all_controls):
    return {"level": {}, "all": {"checkpoint": all_controls, "max_lr": 0.03}}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, controllers):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(gloo_rank, (folder, controllers), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("rule", ["level", "all"])
class TestEachRule:
    @pytest.mark.parametrize("name", ["ddp", "fsdp"])
    def test_the_rates_of_one_process_and_a_resume(self, ranks, controllers, rule, name):
        (rates, largest), (other_rates, _) = (seen[rule, name] for seen in ranks)
        assert rates == other_rates
        assert_close(rates, Run(steps=STEPS, **controllers[rule]).run(STEPS).rates, rtol=1e-2)
        assert all(seen[rule, name, "resumed"] == rates for seen in ranks)
        assert largest == (3 * 5 * 512 if name == "fsdp" else 10)  # the sample, or a few numbers

    def test_zero_redundancy_is_judged_by_the_sgd_inside(self, ranks, controllers, rule):
        assert ranks[0][rule, "zero"] == ranks[1][rule, "zero"]
        alone = Run(SGD, STEPS, **controllers[rule]).run(STEPS).rates
        assert_close(ranks[0][rule, "zero"], alone, rtol=1e-2)

    def test_losses_that_only_one_rank_has_count_for_all(self, ranks, rule):
        (agreed, _), (other, given) = (seen[rule, "one-sided"] for seen in ranks)
        assert agreed == other
        _, history, heeded = agreed
        assert heeded["values"][-1] == given[-1] > 0
        assert all(entry["loss"] for entry in history[1:])
        assert np.diff([entry["level"] for entry in history[1:]]).max() <= 0


@pytest.mark.parametrize("rule", ["level", "all"])
def test_uneven_inputs(ranks, rule):
    (rates, *end), (other_rates, *other_end) = (seen[rule, "join"] for seen in ranks)
    both = sorted(set(rates) & set(other_rates))
    assert len(both) == 4 + 2 + 3
    assert [rates[step] for step in both] == [other_rates[step] for step in both]
    assert end == other_end
    assert end[1] == 9 + 8 + 3 + 3


def test_ranks_agree_only_where_they_share_weights(ranks):
    first, second = ranks
    alone = Run(steps=STEPS).run(STEPS).rates
    assert first["only one"] == alone
    assert all(seen["a model each"][0] == seen["a model each"][1] for seen in ranks)
    assert first["the same start"] == first["a model each"][1] != second["the same start"]
    assert first["averaged"] == second["averaged"]
    assert_close(first["averaged"], alone, rtol=1e-2)
    assert first["told to"] == second["told to"]
    assert first["told not to"] != second["told not to"]


def test_a_rank_that_has_no_input_in_its_first_join_catches_up(ranks):
    for steps, one, other in zip((7, 10), *(seen["no input"] for seen in ranks), strict=True):
        assert one[1][1:] == other[1][1:]  # the first rates are read before its first forward
        assert one[2] == other[2] == steps
        assert one[3] == other[3]  # the replicas' losses


def test_ranks_wait_for_each_other_again_after_a_join_even_one_that_throws(ranks):
    assert all(seen["after a join"] == ((4, [0, 1], True),) * 2 for seen in ranks)


def test_pytorch_is_left_as_it_was(ranks):
    assert all((seen["patched"], seen["hooks"]) == ([], 0) for seen in ranks)


def test_a_scheduler_can_be_built_inside_a_join(ranks):
    assert ranks[0]["built inside a join"] == ranks[1]["built inside a join"]
    assert ranks[0]["built inside a join"][0] == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_under_another_controller(all_controls, tmp_path):
    first, second = Run(checkpoint=all_controls).run(20), Run()
    dcp.save({"scheduler": first.scheduler}, checkpoint_id=tmp_path)
    dcp.load({"scheduler": second.scheduler}, checkpoint_id=tmp_path)
    assert second.scheduler.history == first.scheduler.history
    assert second.scheduler.get_last_lr() == first.scheduler.get_last_lr()
