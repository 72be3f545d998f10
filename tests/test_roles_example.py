"""`param_groups` with an example run and with the user's own roles, and how it prints."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchvision
from scheduler_runs import network, through_a_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from lrpilot import param_groups
from lrpilot.errors import UserError

X, Y = torch.ones(3, 4), torch.zeros(3)
IN_ORDER = ["input", "early", "middle", "late", "output"]


def matrices(model, **options):
    roles = param_groups(model, **options).roles
    return {k.removesuffix(".weight"): v for k, v in roles.items() if v not in ("gain", "bias")}


class Routed(nn.Module):
    """Its order is data, which no reading of `forward` can see."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abcde"})
        self.route = "daebc"

    def forward(self, x):
        for name in self.route:
            x = self.parts[name](x)
        return x


ROUTED = {f"parts.{name}": role for name, role in zip("daebc", IN_ORDER, strict=True)}


@pytest.mark.parametrize(
    "example",
    [X, (X,), [X, Y], (X, Y, Y), {"x": X}, {"x": X, "labels": Y}, lambda model: model(X)],
)
def test_an_example_settles_the_order(example):
    assert matrices(Routed()) != ROUTED
    assert matrices(Routed(), example=example) == ROUTED


def test_frozen_layers_keep_their_place_and_those_not_run_their_role():
    model = Routed()
    model.parts.d.requires_grad_(False)
    model.route = "dabc"
    assert matrices(model, example=X) == {
        "parts.a": "early",
        "parts.b": "late",
        "parts.c": "output",
        "parts.e": "output",
    }


class Forked(nn.Module):
    """Two inputs and three heads, all of one shape. What `f` reads of `e` is detached."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d, self.e, self.f = (nn.Linear(4, 4) for _ in range(6))

    def forward(self, x, y):
        both = torch.zeros(3, 8)
        both[:, :4], both[:, 4:] = self.a(x), y @ self.b.weight.T
        hidden = self.c(both.view(3, 2, 4).sum(1))
        return self.d(hidden), self.f(self.e(hidden).detach())


def test_an_example_finds_every_input_and_head():
    expected = {"a": "input", "b": "input", "c": "middle"} | dict.fromkeys("def", "output")
    assert matrices(Forked(), example=(X, X)) == expected


class Forces(Routed):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x)


def test_a_backward_pass_within_forward_is_no_use():
    assert matrices(Forces(), example=X) == ROUTED
    assert not X.requires_grad


def test_an_example_agrees_with_the_reading_of_ordinary_models():
    vit = torchvision.models.VisionTransformer(8, 4, 2, 2, 8, 8, num_classes=3)
    for model in (torchvision.models.resnet18(), vit, copy.deepcopy(vit).eval()):
        assert matrices(model, example=torch.ones(2, 3, 8, 8)) == matrices(model)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(5, 4, max_norm=0.1), nn.BatchNorm1d(4)
        self.drop, self.head = nn.Dropout(), nn.utils.spectral_norm(nn.Linear(4, 2))
        self.register_buffer("mean", torch.zeros(()))
        self.calls, self.seen = 0, []

    def forward(self, tokens):
        x = self.drop(self.norm(self.words(tokens.add_(1))))
        self.mean, self.calls = x.mean().detach(), self.calls + 1
        self.seen.append(random.random() + np.random.rand())
        self.drop.eval()
        return self.head(x)


@pytest.mark.parametrize("tokens", [torch.arange(3), torch.arange(1)], ids=["runs", "fails"])
def test_an_example_leaves_no_trace(tokens):
    def state():
        tensors = [*model.state_dict().values(), model.words.weight.grad, torch.get_rng_state()]
        return (
            [(tensor.tolist(), tensor.data_ptr()) for tensor in (*tensors[:-1], tokens)],
            (tensors[-1].tolist(), random.getstate(), np.random.get_state()[2]),
            (model.calls, list(model.seen), [module.training for module in model.modules()]),
        )

    model = Restless()
    model.words.weight.grad = torch.ones(5, 4)
    before = state()
    if len(tokens) > 1:
        assert matrices(model, example=tokens) == {"words": "input", "head.weight_orig": "output"}
    else:
        with pytest.raises(UserError, match=r"(?s)more than 1 value per channel.*example=lambda"):
            param_groups(model, example=tokens)
    assert state() == before
    assert model.norm.weight.grad is None


def test_wrapped_and_sharded_models(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.compile(nn.parallel.DistributedDataParallel(Routed()), backend="eager")
        found = matrices(model, example=X, roles={"parts.a.weight": "late"})
        assert list(found.values()) == ["input", "middle", "late", "late", "output"]
        kept = param_groups(model := Routed(), example=X).roles
        fully_shard(model)
        with pytest.raises(UserError, match="Before sharding"):
            param_groups(model, example=X)
        assert matrices(model, roles=kept) == ROUTED
    finally:
        dist.destroy_process_group()


def test_the_user_overrules_any_weight_and_the_last_match_counts():
    own = {"2": "output", "[23].bias": "gain", "4.w*": "late"}
    expected = {"2.weight": "output", "2.bias": "gain", "3.bias": "gain", "4.weight": "late"}
    assert param_groups(network(), roles=own).roles == param_groups(network()).roles | expected


def test_a_tied_weight_answers_to_each_of_its_names():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    assert matrices(model, roles={"1.weight": "late"}) == {"0": "late"}


def test_all_bad_patterns_and_roles_are_named():
    with pytest.raises(UserError, match=r"(?s)'part\.a\.\*'.*parts\.a\..*'head'.*output"):
        param_groups(Routed(), roles={"part.a.*": "input", "parts.b.*": "head"})
    with pytest.raises(UserError, match="must be a dict"):
        param_groups(Routed(), roles=["parts.a"])


def test_the_groups_print_as_a_table_and_are_a_list():
    groups = param_groups(network())
    rows = [line.split() for line in str(groups).splitlines()]
    assert rows[:2] == [["role", "tensors", "weights", "names"], ["input", "1", "120", "0.weight"]]
    optimizer = torch.optim.Adam([*groups, {"params": [nn.Parameter(Y.clone())]}])
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["role"] == "input"
    assert str(copy.deepcopy(groups)) == str(groups)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_a_scripted_model():
    scripted, expected = torch.jit.script(network()), param_groups(network()).roles
    assert param_groups(scripted).roles == expected
    for _ in range(3):  # TorchScript optimises a model that has run
        assert param_groups(scripted, example=torch.ones(2, 8)).roles == expected
        scripted(torch.ones(2, 8))
