"""The keywords and flags that describe a task."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lrpilot.fields import COUNT, NOT_NEGATIVE, flag_name, option, up_to

WIDTH = up_to(4096)


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The trainee and its data"""

    task: Any = option(
        None,
        "module:function that returns a lrpilot.Task of your own, in place of the flags below; "
        "to train and test, several, of which each episode draws one",
        type=str,
        nargs="+",
    )
    steps: int | None = option(
        None,
        "optimizer steps in a run (default: the task's own; 300 to compare and export; else "
        "--max-steps times --update-freq)",
        up_to(10**9),
    )
    dataset: str = option(
        "fashion-mini",
        "fashion-mini, cifar10, cifar100, fashion-mnist, mnist, or the path of an image tree, "
        "an .npz or a .csv",
    )
    data_dir: str | None = option(None, "where named data sets are (default: ./data)")
    download: bool = option(False, "download a named data set that is missing")
    label_column: str | None = option(
        None, "a table's label column, by name or by number from 1 (default: the evident one)"
    )
    columns: tuple[str, ...] | None = option(
        None,
        "a table's features, by name, number or range such as 2-5 (default: all but the label "
        "and identifiers)",
        nargs="+",
        metavar="COLUMN",
    )
    drop_columns: tuple[str, ...] | None = option(
        None, "a table's columns to leave out", nargs="+", metavar="COLUMN"
    )
    encoding: str | None = option(None, "of a table's text, such as cp1250 (default: detected)")
    architecture: str = option(
        "resnet18",
        "resnet18, resnet18-cifar, lenet5, mlp, any torchvision classifier, or module:function",
    )
    width: int | None = option(
        None, "first channels of a ResNet18, or hidden units of mlp (default: 64)", WIDTH
    )
    batch_size: int = option(32, "examples in a trainee's step", up_to(65536))
    val_size: int | None = option(
        None, "validation examples (default: a fifth of the data, 1000 at most)", COUNT
    )
    augment: bool = option(False, "shift and flip training images at random")
    trainee_optimizer: str = option(
        "adam",
        "the trainee's optimizer; sgd has momentum 0.9, and pilot is lrpilot.Pilot",
        choices=("adam", "adamw", "sgd", "pilot"),
    )
    weight_decay: float = option(0.0, "the trainee's weight decay", NOT_NEGATIVE)

    def __post_init__(self) -> None:
        """Lists become tuples, which can be hashed. A lone task stands for itself."""
        vars(self).update({key: tuple(v) for key, v in vars(self).items() if isinstance(v, list)})
        if isinstance(self.task, tuple) and len(self.task) == 1:
            vars(self)["task"] = self.task[0]

    @property
    def tasks(self) -> tuple[Any, ...]:
        return as_tuple(self.task)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Of a setting that holds nothing, one value or several."""
    return () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)


# Those that a task of the user's own, or the family, has no use for.
CLASSIFIER_OPTIONS = tuple(
    field.name
    for field in dataclasses.fields(TaskOptions)
    if field.name not in ("task", "steps", "data_dir", "download")
)


def overruled(given: dict[str, Any]) -> list[str]:
    """A note if flags are given that another one makes pointless."""
    winner = next((name for name in ("task", "family") if given.get(name)), None)
    idle = [flag_name(name) for name in (*CLASSIFIER_OPTIONS, "update_freq") if name in given]
    unused = {flag_name(winner): idle} if winner else {}
    if winner != "task" and given.get("trainee_optimizer") == "pilot":
        idle.remove(flag_name("trainee_optimizer"))
        own = [flag_name(name) for name in ("weight_decay", "stack") if given.get(name)]
        unused["--trainee-optimizer pilot"] = own
    if given.get("steps_range") and given.get("steps") and not given.get("stand_in_widths"):
        unused["--steps-range"] = ["--steps"]
    return [
        f"Note: {flag} leaves {', '.join(rest)} unused." for flag, rest in unused.items() if rest
    ]
