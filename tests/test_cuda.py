"""Everything that needs a GPU."""

import subprocess
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchvision
from gymnasium.utils.env_checker import check_env
from support import TINY_FLAGS, Trainer, lively_checkpoint, make, make_vec
from torch import nn

from lrpilot import PilotLR
from lrpilot.envs import ENV_IDS
from lrpilot.tasks.family.basic import fresh_or_trained
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack
from utils import ensure_shared_grads

pytestmark = pytest.mark.cuda
UP = np.array([0.8], dtype=np.float32)


def episode(env, seed=0):
    observations = [env.reset(seed=seed)[0]]
    for i in range(6):
        observation, _, _, _, info = env.step(UP * (i < 3))
        observations.append(observation)
    return np.array(observations), info["val_loss"]


def count_syncs(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_check_env(env_id):
    check_env(make(env_id, device="cuda", architecture="resnet18").unwrapped)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_graph_equals_eager_and_survives_resets(precision, optimizer):
    options = {"architecture": "resnet18", "precision": precision, "trainee_optimizer": optimizer}
    options |= {"device": "cuda", "augment": True, "weight_decay": 0.01, "update_freq": 8}
    graphed, eager = make(**options), make(**options)
    eager.reset()
    eager.unwrapped.batch.trainee_rows[0][0].graph = None
    first, loss = episode(graphed)
    assert graphed.unwrapped.batch.trainee_rows[0][0].graph.graph is not None
    assert loss < 2.2
    episode(graphed, seed=1)
    np.testing.assert_array_equal(episode(graphed)[0], first)
    np.testing.assert_allclose(episode(eager)[0], first, atol=1e-4)
    torchvision.models.resnet18(num_classes=10).load_state_dict(
        graphed.unwrapped.trainee_state_dict()
    )


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("architecture", ["mlp", "resnet18"])
def test_one_sync_a_decision(architecture, count):
    env = make_vec(count, device="cuda", architecture=architecture, update_freq=12, augment=True)
    env.reset(seed=0)
    for _ in range(3):
        env.step(np.zeros((count, 1)))
    assert count_syncs(lambda: env.step(np.zeros((count, 1)))) == 1


class Impatient(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (x.sum().item() != 0)


def impatient(shape, classes):
    return Impatient(nn.Flatten(), nn.Linear(784, classes))


def test_a_model_that_cannot_be_captured_runs_eagerly():
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert episode(make(device="cuda", architecture="test_cuda:impatient"))[1] < 1.5


@pytest.mark.parametrize("architecture", ["mlp", "lenet5"])
def test_stack_equals_singles_and_returns_tensors(architecture):
    options = {"device": "cuda", "architecture": architecture, "initial_lr": 1e-4}
    vector = make_vec(3, tensors=True, **options)
    vector.reset(seed=5)
    for i in range(6):
        step = vector.step(torch.full((3, 1), 0.8 * (i < 1), device="cuda"))
    assert all(part.is_cuda for part in step[:4])
    assert vector.unwrapped.batch.trainee_rows[0][0].graph.graph is not None
    for row in range(3):
        single = make(**options)
        single.reset(seed=5 + row)
        for i in range(6):
            info = single.step(UP * (i < 1))[4]
        assert step[4]["val_loss"][row] == pytest.approx(info["val_loss"], rel=5e-3)


@pytest.mark.parametrize("seed", range(12))
def test_family_stacks_are_captured_and_equal_single_trainees(seed):
    task = fresh_or_trained(np.random.default_rng(seed), torch.device("cuda", 0))
    stack, single = Stack(task, [1, 2]), Trainee(task, 2, precision="fp32")
    stacked = stack.train([[1e-3] * 8, [1e-5] * 8]).losses[1]
    assert stack.graph.graph is not None
    torch.testing.assert_close(stacked, single.train([[1e-5] * 8]).losses[0], rtol=1e-2, atol=1e-3)


def test_gradients_from_the_gpu_are_complete_when_read():
    local, shared = nn.Linear(2048, 2048).cuda(), nn.Linear(2048, 2048).share_memory()
    for _ in range(3):
        local.zero_grad()
        local(torch.randn(4096, 2048, device="cuda")).square().sum().backward()
        ensure_shared_grads(local, shared, gpu=True)
        assert torch.equal(shared.weight.grad.clone(), local.weight.grad.cpu())


def scheduled_rates(path, graphed, steps=300, on_step=lambda step, work: work()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).cuda()
    x, rate = torch.randn(64, 8, device="cuda"), torch.tensor(1e-3, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True, capturable=True)
    scheduler = PilotLR(optimizer, steps, checkpoint=path, max_lr=1e-2)

    def train_step():
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1].sin()).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, rates = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(steps):
            rates.append(rate.clone())
            if graphed and step == 2:
                with torch.cuda.graph(graph):
                    loss = train_step()
            if graphed and step >= 2:
                graph.replay()
            else:
                loss = train_step()
            on_step(step, lambda loss=loss: scheduler.step(loss))
    torch.cuda.synchronize()
    return torch.stack(rates), scheduler


def test_scheduler_in_a_cuda_graph_and_under_nccl(tmp_path):
    path = lively_checkpoint(tmp_path / "c.dat", "LRPilot-v0", max_steps=30)
    eager = scheduled_rates(path, graphed=False)[0]
    assert len(eager.unique()) > 100
    torch.testing.assert_close(scheduled_rates(path, graphed=True)[0], eager, rtol=1e-3, atol=0)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.testing.assert_close(scheduled_rates(path, False)[0], eager, rtol=1e-3, atol=0)
    finally:
        dist.destroy_process_group()


def test_scheduler_syncs_only_at_decisions(tmp_path):
    path, syncs = lively_checkpoint(tmp_path / "c.dat", "LRPilot-v0"), {}
    _, scheduler = scheduled_rates(
        path, False, on_step=lambda step, work: syncs.update({step + 1: count_syncs(work)})
    )
    decisions = {entry["step"] for entry in scheduler.history if entry["reason"] == "decision"}
    assert {step for step, count in syncs.items() if count} == decisions - {0}


def gpu_processes():
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return {int(pid) for pid in subprocess.check_output(query, text=True).split()}


def test_only_the_assigned_worker_opens_a_context(tmp_path):
    flags = f"{TINY_FLAGS} --from-scratch --workers 2 --gpu-ids 0 -1 --test-interval 0.5"
    with Trainer(flags, tmp_path) as trainer:
        trainer.wait_for_updates([0, 1])
        ours = {title: p.pid for title, p in trainer.agents().items()} | {
            "main": trainer.process.pid
        }
        on_gpu = gpu_processes()
        assert [title for title, pid in ours.items() if pid in on_gpu] == ["Train Agent: 0"]
