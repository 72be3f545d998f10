"""The time of a whole training step with Pilot, and its state, over fused AdamW's."""

import argparse
import dataclasses
import time

import torch
from common import hardware
from torch.utils._pytree import tree_leaves

from benchmarks.recipes import language, vision
from benchmarks.recipes.parts import ADAMW, classifier
from benchmarks.suite_runs import built
from lrpilot.commands.compare import methods
from lrpilot.tasks.tensors import OptimizerSpec

_SKIPPED = 10  # steps in which states are made, and sketches are refreshed at every one


def resnet18(device):
    task = vision.cifar_task(device, 1000, batch_size=128)
    return dataclasses.replace(task, name="ResNet18, batch 128", optimizer=OptimizerSpec("adamw"))


def transformer(device):
    name, build = "transformer, 4,096 tokens", lambda: language.Transformer(384, 6)
    return classifier(name, build, language.letters(), ADAMW, 4096 // language.CONTEXT, 1000)


def step_seconds(task, steps):
    """With the task's own optimizer and with Pilot, which take turns. Also returns the two."""
    models, totals = [task.new_model(0) for _ in range(2)], [0.0, 0.0]
    ways = [methods.default(task, models[0]), methods.pilot(task, models[1])]
    wait = torch.cuda.synchronize if task.device.type == "cuda" else lambda: None
    clock = time.perf_counter if task.device.type == "cuda" else time.process_time
    for step, batch in zip(range(_SKIPPED + steps), task.batches(0), strict=False):
        for i, (model, way) in enumerate(zip(models, ways, strict=True)):
            began = clock()
            way.before_step(loss := task.compute_gradients(model, batch))
            way.optimizer.step()
            way.after_step(loss)
            wait()
            totals[i] += (clock() - began) / steps * (step >= _SKIPPED)
    return totals, [way.optimizer for way in ways]


def state_bytes(optimizer):
    return sum(x.nbytes for x in tree_leaves(optimizer.state_dict()) if torch.is_tensor(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(f"{hardware(args.device)}, {torch.get_num_threads()} threads\n")
    print("| Model | Weights | AdamW's step | Time | State |\n| --- | --- | --- | --- | --- |")
    for recipe in (resnet18, transformer, vision.pretrained_resnet18):
        task = built(recipe, args.device)
        (own, pilot), optimizers = step_seconds(task, args.steps)
        weights = sum(p.numel() for p in task.new_model(0).parameters())
        state = state_bytes(optimizers[1]) / state_bytes(optimizers[0])
        print(f"| {task.name} | {weights:,} | {own:.2f} s | {pilot / own:.2f} | {state:.2f} |")


if __name__ == "__main__":
    main()
