"""`lrpilot.param_groups`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn

from lrpilot import param_groups
from lrpilot.errors import UserError
from lrpilot.watch.roles import embedding_tables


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


def test_tables_are_told_from_first_layers():
    assert embedding_tables(Tied()) == {"head.weight", "positions"}
    vit = torchvision.models.VisionTransformer(8, 4, 2, 2, 8, 8, num_classes=3)
    assert embedding_tables(vit) == {"class_token", "encoder.pos_embedding"}


HEADS = {
    "deeplabv3_resnet50": "classifier.4 aux_classifier.4",
    "fasterrcnn_resnet50_fpn": "rpn.head.cls_logits rpn.head.bbox_pred "
    "roi_heads.box_predictor.cls_score roi_heads.box_predictor.bbox_pred",
    "retinanet_resnet50_fpn": "head.classification_head.cls_logits head.regression_head.bbox_reg",
    "lraspp_mobilenet_v3_large": "classifier.low_classifier classifier.high_classifier",
}


@pytest.mark.parametrize("name", HEADS)
def test_every_head_of_a_vision_model_is_an_output(name):
    options = {"aux_loss": True} if "deeplab" in name else {}
    with torch.device("meta"):
        model = torchvision.models.get_model(name, weights_backbone=None, **options)
    assert having("output", model) == [f"{head}.weight" for head in HEADS[name].split()]


def listed(**parts):
    model = nn.Module()
    for name, part in parts.items():
        model.add_module(name, nn.Linear(*part) if isinstance(part, tuple) else part)
    return model


@pytest.mark.parametrize(
    ("parts", "heads"),
    [
        ({"body": (4, 8), "pi": (8, 3), "v": (8, 1)}, "pi v"),
        (
            {"body": (4, 8), "heads": nn.ModuleList([nn.Linear(8, 9), nn.Linear(8, 9)])},
            "heads.0 heads.1",
        ),
        ({"head": (4, 8), "body": (8, 8), "tail": (8, 4)}, "tail"),
        ({"body": (4, 8), "pre_classifier": (8, 6), "classifier": (6, 2)}, "classifier"),
        ({"body": (4, 8), "attention": (8, 1), "out": (8, 2)}, "out"),
        ({"body": (4, 8), "mean": (8, 2), "log_var": (8, 2), "decoder": (2, 4)}, "decoder"),
    ],
)
def test_a_head_is_a_layer_that_feeds_no_other(parts, heads):
    assert having("output", listed(**parts)) == [f"{head}.weight" for head in heads.split()]


def test_the_pictures_and_the_time_step_each_have_an_input():
    time = listed(linear_1=(8, 16), linear_2=(16, 16))
    convs = {name: nn.Conv2d(8, 8, 1) for name in ("conv_in", "down", "up", "conv_out")}
    for unet in (
        listed(time_embedding=time, **convs),
        listed(**convs | {"down": None}, time_embedding=time, end=(8, 8)),
    ):
        assert set(having("input", unet)) == {"time_embedding.linear_1.weight", "conv_in.weight"}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_the_magnitude_of_weight_norm_is_a_gain(norm):
    model = nn.Sequential(norm(nn.Conv1d(4, 4, 3, bias=False)), norm(nn.Linear(4, 1, bias=False)))
    found = roles(model)
    assert [found[name] for name, _ in model.named_parameters()] == [
        "gain",
        "input",
        "gain",
        "output",
    ]


SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 6}


def test_every_head_of_a_hugging_face_model_is_an_output():
    from transformers import BertConfig, BertForPreTraining, CLIPConfig, CLIPModel

    clip = CLIPModel(CLIPConfig(text_config=SMALL, vision_config=SMALL, projection_dim=8))
    assert set(having("output", clip)) == {"visual_projection.weight", "text_projection.weight"}
    assert "vision_model.embeddings.patch_embedding.weight" in having("input", clip)
    assert set(having("output", BertForPreTraining(BertConfig(**SMALL)))) == {
        "bert.embeddings.word_embeddings.weight",
        "cls.seq_relationship.weight",
    }


@pytest.mark.parametrize("example", [None, {"input_ids": torch.ones(2, 3, dtype=torch.long)}])
def test_prompts_are_inputs_and_ia3_vectors_are_gains(example):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    for config, expected in [
        (peft.PromptTuningConfig(num_virtual_tokens=3), {"input"}),
        (peft.PrefixTuningConfig(num_virtual_tokens=3), {"input"}),
        (peft.PromptEncoderConfig(num_virtual_tokens=3), {"input", "bias"}),
        (peft.IA3Config(), {"gain"}),
    ]:
        config.task_type = "CAUSAL_LM"
        model = peft.get_peft_model(LlamaForCausalLM(LlamaConfig(vocab_size=9, **SMALL)), config)
        assert {group["role"] for group in param_groups(model, example=example)} == expected


def test_biases_of_several_dimensions_are_spared_from_decay():
    from transformers import GptOssConfig, GptOssForCausalLM, T5Config, T5EncoderModel

    for model in [
        GptOssForCausalLM(GptOssConfig(vocab_size=9, num_local_experts=4, head_dim=4, **SMALL)),
        T5EncoderModel(T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=6, num_layers=1)),
        torchvision.models.SwinTransformer([2, 2], 8, [2], [2], [2, 2]),
    ]:
        groups = param_groups(model, decay_gains_and_biases=False)
        spared = {p for group in groups if group.get("weight_decay") == 0 for p in group["params"]}
        biases = {p for name, p in model.named_parameters() if "bias" in name and p.dim() > 1}
        assert biases
        assert {p for p in spared if p.dim() > 1} == biases
