"""What is written down about a run: what really ran, in a form that is safe to share."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lrpilot.envs import ENV_IDS
from lrpilot.envs.options import ENV_KEYWORDS
from lrpilot.errors import UserError
from lrpilot.files import read_records
from lrpilot.run.options import HIDDEN, OtherEnvs
from lrpilot.tasks.options import CLASSIFIER_OPTIONS, as_tuple

Records = list[dict[str, Any]]
ELSEWHERE = ".../"  # stands for the folders of a path outside the working folder
OTHER_KEYWORDS = tuple(vars(OtherEnvs()))
_SECRET_WORDS = re.compile(
    r"(token|secret|password|passwd|pass|pwd|key|pin|auth|credentials?)(_|$)"
)
_FOLDERS = re.compile(r"(?<![\w.:/~)\]])/(?:[^\s/'\"]+/)+")
_TELLING_LENGTH = 8  # a shorter value may be an ordinary word of the message


def last_run(path: Path) -> dict[str, Records]:
    """By kind. A file can hold several runs; the last goes back to its start from nothing."""
    kinds: dict[str, Records] = defaultdict(list)
    for record in read_records(path):
        if record.get("kind") == "start" and not record.get("resumed"):
            kinds.clear()
        if isinstance(record.get("episodes"), int) and "time" in record:
            kinds[str(record.get("kind"))].append(record)
    if not kinds["start"]:
        raise UserError(f"{path} is not a metrics file. Give the trainer's ENV_metrics.jsonl.")
    return kinds


def literal(text: str) -> Any:
    """The value of one of `--env-kwargs`."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text


def is_secret(pair: str) -> bool:
    """Whether a KEY=VALUE says that it is one. Such a value is not even shown to its owner."""
    key, _, text = pair.partition("=")
    return bool(_SECRET_WORDS.search(key.lower()) or re.search("://.*[@?]", text))


def is_recorded(pair: str) -> bool:
    """Only numbers and truth values are. Any text may be a secret, a path or the name of code."""
    return not (is_secret(pair) or re.search("['\"]", repr(literal(pair.partition("=")[2]))))


def hidden(pair: str) -> str:
    return f"{pair.partition('=')[0]}={HIDDEN}"


def short_path(text: str) -> str:
    path = Path(text)
    if not path.is_absolute():
        return text
    inside = Path.cwd().name and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd())) if inside else ELSEWHERE + path.name


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that apply to the run, as plain values, with no absolute path and no secret."""
    ours = settings.get("env") in ENV_IDS
    unused = set(OTHER_KEYWORDS if ours else ENV_KEYWORDS) - {"controls"}
    if settings.get("task") or settings.get("family"):
        unused |= {*CLASSIFIER_OPTIONS, "update_freq", "data_dir"}
    if ours and settings.get("trainee_optimizer") == "pilot":
        unused = unused - {"trainee_optimizer"} | {"weight_decay"}
    if settings.get("algo") != "ppo":
        unused |= {"ppo_epochs", "minibatches", "clip_coef"}
    kept = {key: value for key, value in settings.items() if key not in unused}
    for key in ("task", "target"):
        if names := tuple(short_path(str(task)) for task in as_tuple(kept.get(key))):
            kept[key] = names if len(names) > 1 else names[0]
    if pairs := kept.get("env_kwargs"):
        kept["env_kwargs"] = tuple(p if is_recorded(p) else hidden(p) for p in map(str, pairs))
    return {key: short_path(v) if isinstance(v, str) else v for key, v in kept.items()}


def scrubbed(text: str, env_kwargs: Iterable[str] = ()) -> str:
    """Free text, such as a traceback, without absolute paths and unrecorded values."""
    for pair in env_kwargs:
        if not is_recorded(pair):
            text, value = text.replace(pair, hidden(pair)), literal(pair.partition("=")[2])
            # A list or a dict is hidden string by string, as a message may quote only one.
            parts = [value] if isinstance(value, str) else re.findall(r"[^\s'\"]+", repr(value))
            for part in filter(None, parts):
                if len(part) >= _TELLING_LENGTH or (is_secret(pair) and len(part) > 2):
                    text = text.replace(part, HIDDEN)
    for folder, short in ((Path.cwd(), ""), (os.environ.get("HOME", ""), ELSEWHERE)):
        if Path(folder).name:  # these two are known, so their names may hold spaces
            text = re.sub(rf"(?<![\w.]){re.escape(str(folder))}/", short, text)
    return _FOLDERS.sub(ELSEWHERE, text)
