"""Make a trained checkpoint the package's own: `python scripts/ship_controller.py CHECKPOINT`.

The optimizer's state and the folders of the machine that trained it are left out.
"""

import dataclasses
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lrpilot import checkpoint
from lrpilot.errors import exit_on_user_error
from lrpilot.run.settings import Files


def main() -> None:
    state = checkpoint.load(sys.argv[1])
    settings = state["settings"] | dataclasses.asdict(Files())
    path = checkpoint.shipped_for("all", pilot=settings.get("trainee_optimizer") == "pilot")
    checkpoint.save(state | {"optimizers": [], "settings": settings}, path)
    print(f"Wrote {path}: {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    exit_on_user_error(main) if len(sys.argv) == 2 else sys.exit(__doc__)
