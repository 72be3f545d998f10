"""A short fine-tuning of all of distilgpt2 on Python's source, and what it forgets of prose.

The text is that of the standard library, so figures differ a little between versions of Python.
AdamW has warm-up and linear decay. All runs clip the gradient at 1, and take about two minutes.
"""

import argparse
import functools
import sysconfig
from pathlib import Path

import torch
import transformers
from common import hardware

import lrpilot
from lrpilot.control.schedule import warmup_and_decay

MODEL, TOKENS, BATCH, STEPS, HELD_OUT = "distilbert/distilgpt2", 32, 4, 50, 64


@functools.cache
def pieces(*names):
    """Rows of tokens, in a fixed random order."""
    folder = Path(sysconfig.get_path("stdlib"))
    words = (word for name in names for word in (folder / name).read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(words)).input_ids
    rows = torch.tensor(tokens).unfold(0, TOKENS, TOKENS)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def run(rate, seed):
    """The held-out losses on code and on prose. Without a `rate` it trains with Pilot."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    code, prose = pieces("zipfile.py", "pickle.py"), pieces("LICENSE.txt")
    if rate is None:
        optimizer = lrpilot.Pilot(model, STEPS)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(seed)
    for step in range(STEPS):
        batch = code[torch.randint(HELD_OUT, len(code), (BATCH,))]
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if rate is None:
            optimizer.step(loss=loss)
        else:
            optimizer.param_groups[0]["lr"] = rate * warmup_and_decay(step, STEPS)
            optimizer.step()
    with torch.no_grad():
        return [model.eval()(x, labels=x).loss.item() for x in (code[:HELD_OUT], prose[:HELD_OUT])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="*", default=[2.5e-4, 6e-4, 1.5e-3])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"{hardware()}\n\n| Run | Code | Prose |\n| --- | --- | --- |")
    for rate in [None, *args.rates]:
        name = "`Pilot`" if rate is None else f"AdamW at {rate:g}"
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in run(rate, args.seed))} |", flush=True)


if __name__ == "__main__":
    main()
