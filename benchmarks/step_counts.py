"""The operations, collectives and memory of Pilot's step, counted on tensors that hold no values.

An operation is a call of ATen that is no view and no bare allocation. The figures are means over 20
steps in the middle of a run, with weight decay and one decision.
"""

import collections
import contextlib
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lrpilot import Pilot
from lrpilot.optim import budget, origin, setup
from lrpilot.optim.shards import local_part

STEPS, _TAKEN, _TOTAL = 20, 1000, 5000
_FREE = ("empty", "_unsafe_view", "wait_tensor", "_wrap_tensor_autograd", "promote_types")


class Counter(TorchDispatchMode):
    """What is read from a meta tensor comes as ones."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.operations, self.live = collections.Counter(), {}
        self.collectives = self.payload = self.peak = 0

    def collective(self, tensor, **options):
        self.collectives, self.payload = self.collectives + 1, self.payload + tensor.nbytes

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name, kwargs = operation.name().partition("::")[2].partition(".")[0], kwargs or {}
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
        if "c10d" in operation.namespace and name not in _FREE:
            self.collective(tensors[0])
        if name == "_to_copy" and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            result = torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif name == "_local_scalar_dense" and args[0].is_meta:
            result = args[0].dtype == torch.bool or 1.0
        elif name.startswith("_fused") or (name.startswith("_foreach") and name.endswith("_")):
            result = None  # slow on meta tensors, and they allocate nothing
        else:
            result = operation(*args, **kwargs)
        if operation.namespace != "aten" or operation.is_view:
            return result
        on_device = any(x.is_meta for x in tree_leaves([tensors, result]) if torch.is_tensor(x))
        self.operations[name] += on_device and not any(word in name for word in _FREE)
        for tensor in () if operation._schema.is_mutable else tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def resnet50():
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    return model, lambda: model(torch.empty(128, 3, 224, 224))


def _language_model(model):
    tokens, mask = torch.zeros(8, 1024, dtype=torch.long), torch.empty(8, 1, 1024, 1024)
    return model, lambda: model(tokens, attention_mask=mask, position_ids=tokens[:1])


def gpt2(depth=12):
    from transformers import GPT2Config, GPT2LMHeadModel

    return _language_model(GPT2LMHeadModel(GPT2Config(n_layer=depth, use_cache=False)))


def llama_1b():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
    sizes |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)
    return _language_model(LlamaForCausalLM(config))


@contextlib.contextmanager
def _sharded(model, ranks):
    """By rows, as FSDP2 does it. This process is rank 0, and the others are pretended."""
    import torch.testing._internal.distributed.fake_pg  # registers the backend

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        mesh, shards = init_device_mesh("cpu", (ranks,)), {}
        for layer in model.modules():
            for name, weight in layer._parameters.items():
                if weight is not None and weight not in shards:
                    shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                    shards[weight] = torch.nn.Parameter(shard)
                layer._parameters[name] = shards.get(weight)
        with mock.patch.object(type(mesh), "device_type", "meta", create=True):
            yield
    finally:
        dist.destroy_process_group()


def _to_the_middle(optimizer):
    controller, run = optimizer._controller, optimizer._run
    schedule = controller.schedule
    run.steps = run.age = controller.step = schedule.begin = _TAKEN
    schedule.end, schedule.decision = _TAKEN + STEPS // 2, schedule.decisions // 2
    schedule.decay_share = controller.memorising.share = 1.0
    controller.set_traits(schedule.traits)
    optimizer._write_controls()


def _bytes(tensors):
    storages = {local_part(x).untyped_storage() for x in tensors if torch.is_tensor(x)}
    return sum(storage.nbytes() for storage in storages)


def count(build, ranks=1, pretrained=False):
    """Memory is over that of AdamW's state, and the payload over that of all the gradients."""
    with torch.device("meta"):
        model, forward = build()
        uses = budget.UseCounter(model)
        forward()
    uses.stop()
    counter, loss = Counter(), torch.ones((), device="meta")
    with (
        _sharded(model, ranks) if ranks > 1 else contextlib.nullcontext(),
        mock.patch.multiple(origin, _has_structure=lambda _: pretrained, _size=lambda _: 0.02),
        mock.patch.object(origin, "feeds_softmax", return_value=True),
        mock.patch.object(setup, "check"),
        mock.patch.object(dist, "get_backend", return_value="gloo"),
        mock.patch.multiple(dist, all_reduce=counter.collective, broadcast=counter.collective),
    ):
        optimizer, weights = Pilot(model, _TOTAL, _TAKEN / 10), list(model.parameters())
        optimizer._counter = uses
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        with counter:
            optimizer.step(loss=loss)
            _to_the_middle(optimizer)
            counter.reset()
            for _ in range(STEPS):
                optimizer._clipping.unclipped = local_part(optimizer._clipping.weight.grad)
                optimizer.step(loss=loss)
        own = _bytes(weights)
        state = _bytes(tree_leaves([[*optimizer.state.values()], optimizer._run.whiteners]))
    assert [row["reason"] for row in optimizer.history if row["step"] > _TAKEN] == ["decision"]
    assert optimizer.param_groups[0]["weight_decay"]
    return {
        "operations": counter.operations.total() / STEPS,
        "collectives": counter.collectives / STEPS,
        "payload": counter.payload / STEPS / sum(4 * weight.numel() for weight in weights),
        "state": state / 2 / own,
        "peak": (state + counter.peak) / 2 / own,
    }
