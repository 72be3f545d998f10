"""PilotLR in a plain Accelerate loop, with accumulation. It runs under `accelerate launch` too."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lrpilot import PilotLR, param_groups
from lrpilot.data import load_splits


def main(epochs: int = 2, accumulate: int = 2) -> PilotLR:
    accelerator = Accelerator(gradient_accumulation_steps=accumulate)
    train = load_splits("fashion-mini").train
    data = TensorDataset(torch.tensor(train.x) / 255, torch.tensor(train.y))
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(param_groups(model)), DataLoader(data, 32, shuffle=True)
    )
    # The length of the prepared loader is this rank's, and its last window may be short.
    pilot = PilotLR(optimizer, total_steps=epochs * -(-len(batches) // accumulate))
    # `save_state` knows the prepared one. It has no `observe` or `history`, so keep both.
    scheduler = accelerator.prepare(pilot)

    for _ in range(epochs):
        for x, y in batches:
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(x), y)
                accelerator.backward(loss)
                pilot.observe(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    accelerator.print("last decision:", pilot.history[-1])
    return pilot


if __name__ == "__main__":
    main()
