"""Reported recipes on Python's language reference. No controller is trained or selected on them."""

import copy
import functools
import re
from pydoc_data.topics import topics

import torch
from torch import nn

from benchmarks.recipes.parts import ADAM, ADAMW, TRAINER_ADAMW, classifier, dealt

CONTEXT = 64
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TOPICS = "compound specialnames types string-methods debugger formatstrings typesseq execmodel"


def letters():
    """Windows of bytes, and the bytes that follow. Blocks are dealt out, so no part overlaps."""
    paragraphs = dict.fromkeys(p for key in sorted(topics) for p in topics[key].split("\n\n"))
    text = torch.tensor(list("\n\n".join(paragraphs).encode("ascii", "ignore")))
    blocks = text[: len(text) // 1024 * 1024].view(-1, 1024)
    turn = torch.arange(len(blocks)) % 12

    def windows(chosen, stride):
        rows = blocks[chosen].unfold(1, CONTEXT + 1, stride).flatten(0, 1)
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    return windows(turn > 1, 8), windows(turn == 0, CONTEXT), windows(turn == 1, CONTEXT)


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        x = self.tokens(x) + self.positions.weight
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


class _Recurrent(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.tokens = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, x):
        return self.head(self.lstm(self.tokens(x))[0])


class MuonBesideAdamW(torch.optim.Optimizer):
    """Muon takes the hidden matrices, with its steps scaled so that one rate suits both."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})
        hidden = [g for g in self.param_groups if g.get("role") not in _NOT_HIDDEN]
        self.parts = [torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw")]
        if rest := [g for g in self.param_groups if g.get("role") in _NOT_HIDDEN]:
            self.parts.append(ADAMW(rest))

    def step(self, closure=None):
        for part in self.parts:
            part.step()


_NOT_HIDDEN = ("input", "output", "gain", "bias")


def transformer(device):
    build = functools.partial(Transformer, 64, 3)
    return classifier("transformer language model", build, letters(), ADAMW, 8, 400, clip=1.0)


def muon(device):
    name, build = "transformer, Muon beside AdamW", functools.partial(Transformer, 48, 2)
    return classifier(name, build, letters(), MuonBesideAdamW, 8, 250)


def lstm(device):
    return classifier("LSTM language model", _Recurrent, letters(), ADAM, 16, 400, clip=0.25)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def _minilm(name, adapt):
    """Which chapter does a passage come from? Two passes over 400 passages."""
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    encoder, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    texts = [" ".join(re.findall("[A-Za-z]{2,}", topics[key])) for key in _TOPICS.split()]
    tokens = [tokenizer(text, add_special_tokens=False, verbose=False).input_ids for text in texts]
    pieces = [torch.tensor(ids).unfold(0, 11, 11)[:140] for ids in tokens]
    x = nn.functional.pad(torch.cat(pieces), (1, 0), value=tokenizer.cls_token_id)
    y = torch.cat([torch.full((len(part),), label) for label, part in enumerate(pieces)])
    config = copy.deepcopy(encoder.config)
    config.num_labels = len(pieces)

    def build():
        model = AutoModelForSequenceClassification.from_config(config)
        model.base_model.load_state_dict(encoder.state_dict())
        return Logits(adapt(model))

    parts = dealt((x, y), 250, len(y) - 650)
    return classifier(name, build, parts, TRAINER_ADAMW, 8, 100, clip=1.0)


def minilm(device):
    return _minilm("pretrained MiniLM, whole", lambda model: model)


def minilm_lora(device):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)
    return _minilm("pretrained MiniLM, LoRA", lambda model: get_peft_model(model, config))
