"""`lrpilot.param_groups`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn

from lrpilot import param_groups
from lrpilot.errors import UserError


def roles(model):
    names = {id(p): name for name, p in model.named_parameters()}
    pairs = [
        (names[id(p)], group["role"]) for group in param_groups(model) for p in group["params"]
    ]
    learning = [name for name, p in model.named_parameters() if p.requires_grad]
    assert sorted(name for name, _ in pairs) == sorted(learning)
    return dict(pairs)


def having(role, model):
    return [name for name, own in roles(model).items() if own == role]


class Shuffled(nn.Module):
    """Its layers have one shape and say nothing by name, so only `forward` gives their order."""

    def __init__(self, listing):
        super().__init__()
        for name in listing:
            setattr(self, name, nn.Linear(4, 4))

    def body(self, x):
        if x.sum() > 0:
            x = x.to(self.e.weight.dtype)
        return self.c(self.b(self.a(x)))

    def forward(self, x):
        return self.e(
            self.d(self.body(x)).relu(),
        )


@pytest.mark.parametrize("listing", ["abcde", "eabcd", "edcba", "cedab"])
def test_roles_do_not_depend_on_the_listing(listing):
    found = roles(Shuffled(listing))
    in_order = [found[f"{name}.weight"] for name in "abcde"]
    assert in_order == ["input", "early", "middle", "late", "output"]
    assert found["e.bias"] == "bias"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 9, bias=False)
        blocks = nn.ModuleList([nn.Linear(4, 4) for _ in range(3)])
        self.parts = nn.ModuleDict({"blocks": blocks, "norm": nn.LayerNorm((2, 4))})
        self.parts["words"] = nn.Embedding(9, 4)
        self.parts.words.weight = self.head.weight
        self.positions, self.gamma = (
            nn.Parameter(torch.ones(1, 2, 4)),
            nn.Parameter(torch.ones(1, 4)),
        )

    def forward(self, x):
        x = self.parts.words(x) + self.positions
        for block in self.parts["blocks"]:
            x = block(x) * self.gamma
        return self.head(self.parts.norm(x))


class TiedByHand(Tied):
    def __init__(self):
        super().__init__()
        del self.head

    def forward(self, x):
        x = self.parts.words(x) + self.positions
        for block in self.parts.blocks:
            x = block(x) * self.gamma
        return F.linear(self.parts.norm(x), self.parts.words.weight)


@pytest.mark.parametrize("kind", [Tied, TiedByHand])
def test_a_tied_output_layer_is_the_output(kind):
    assert having("output", kind()) in (["head.weight"], ["parts.words.weight"])
    assert having("input", kind()) == ["positions"]
    assert having("gain", kind()) == ["parts.norm.weight", "gamma"]
    assert having("late", kind()) == ["parts.blocks.2.weight"]


def test_torchvision_models():
    resnet = torchvision.models.resnet18()
    assert (having("input", resnet), having("output", resnet)) == (["conv1.weight"], ["fc.weight"])
    assert roles(resnet)["layer4.1.conv2.weight"] == "late"
    vit = torchvision.models.VisionTransformer(8, 4, 2, 2, 8, 8, num_classes=3)
    assert set(having("input", vit)) == {"conv_proj.weight", "class_token", "encoder.pos_embedding"}
    assert having("output", vit) == ["heads.head.weight"]


def test_frozen_layers_are_left_out_and_keep_their_place():
    model = Shuffled("abcde")
    for name in "ae":
        getattr(model, name).requires_grad_(False)
    assert [role for role in roles(model).values() if role != "bias"] == ["early", "middle", "late"]


def test_hugging_face_models_and_adapters():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

    gpt = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=3, n_head=2))
    assert having("output", gpt) == ["transformer.wte.weight"]
    assert having("input", gpt) == ["transformer.wpe.weight"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    bert = BertForSequenceClassification(BertConfig(vocab_size=9, intermediate_size=8, **sizes))
    assert len(having("input", bert)) == 3
    assert having("output", bert) == ["classifier.weight"]
    found = roles(get_peft_model(bert, LoraConfig(task_type="SEQ_CLS")))
    for i, role in enumerate(["early", "middle", "late"]):
        assert [found[name] for name in found if f"{i}.attention.self.value" in name] == [role] * 2
    assert [found[name] for name in found if "classifier" in name] == ["output", "bias"]


def test_compiled_and_ddp_models(tmp_path):
    model = Shuffled("edcba")
    expected = [(g["role"], list(map(id, g["params"]))) for g in param_groups(model)]
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert [(g["role"], list(map(id, g["params"]))) for g in param_groups(wrapped)] == expected
    finally:
        dist.destroy_process_group()


def test_gains_and_biases_can_be_spared_from_decay():
    groups = param_groups(Tied(), decay_gains_and_biases=False)
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
    spared = [group["role"] for group in optimizer.param_groups if not group["weight_decay"]]
    assert spared == ["gain", "bias"]


def test_mistakes():
    with pytest.raises(UserError, match="the model itself"):
        param_groups(Tied().parameters())
    with pytest.raises(UserError, match="lazy modules"):
        param_groups(nn.LazyLinear(3))
