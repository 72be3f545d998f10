"""Seconds from `python main.py` to its first decision, over those of importing torch once."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, hardware, seconds

# ResNet18, which says when it is given its first batch to train on.
ARCHITECTURE = """
from lrpilot.tasks.architectures import find_builder

def announce(module, inputs):
    if module.training and len(inputs[0]) > 2:
        print("DECIDED", flush=True)

def build(shape, classes):
    model = find_builder("resnet18")(shape, classes)
    model.register_forward_pre_hook(announce)
    return model
"""


def first_decision():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "announcing.py").write_text(ARCHITECTURE)
        command = [sys.executable, ROOT / "main.py", "--architecture", "announcing:build"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            taken = seconds(lambda: next(line for line in process.stdout if "DECIDED" in line))
            process.terminate()
            process.communicate()
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    imports = [sys.executable, "-c", "import os, torch, torchvision; os._exit(0)"]
    rounds = range(parser.parse_args().rounds)
    times = [(first_decision(), seconds(lambda: subprocess.run(imports))) for _ in rounds]
    ours, importing = map(statistics.median, zip(*times, strict=True))
    print(f"{hardware()}: {ours:.1f} s against {importing:.1f} s: {ours / importing:.2f}")


if __name__ == "__main__":
    main()
