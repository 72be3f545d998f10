"""The docs against the code: docs/api.md is the API."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, make, run

import lrpilot
from lrpilot import checkpoint, cli, wrappers
from lrpilot.control.controls import ROLES
from lrpilot.control.rules import ALL_FEATURES
from lrpilot.flags import FlagParser

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
API = (ROOT / "docs/api.md").read_text()
COMMANDS = ("train", "test", "compare", "export", "report")
SCRIPTS = {"main.py": "train", "test.py": "test"}
FLAG = r"(?<![\w-])--[a-z][\w-]*"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
PRIVATE_ARGUMENTS = {"self", "place", "epoch"}  # lrpilot sets a task's place; an epoch is refused
each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(page.read_text()) if kind == language]


def entries():
    """Each bullet opens with names or calls, which belong to what its heading names."""
    for heading, body in re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#|\Z)", API, re.M | re.S):
        for owner in re.findall("`(.*?)`", heading):
            for opening in re.findall(r"^- ((?:`.*?`(?:, )?)+)", body, re.M):
                yield from ((owner, entry) for entry in re.findall("`(.*?)`", opening))


@pytest.mark.parametrize(("owner", "entry"), list(entries()), ids=lambda text: text.split("(")[0])
def test_a_call_has_the_arguments_and_defaults_that_are_stated(owner, entry):
    home = type(make().unwrapped) if owner == "unwrapped" else pkgutil.resolve_name(owner)
    name, bracket, arguments = entry.partition("(")
    found = getattr(home, name)
    if bracket:
        stated = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters.values()
        real = inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters
        public = [real[key] for key in real if key not in PRIVATE_ARGUMENTS]
        assert [each.replace(annotation=each.empty) for each in public] == list(stated)


@pytest.mark.parametrize("module", [lrpilot, wrappers])
def test_all_that_is_exported_is_stated(module):
    stated = {entry.split("(")[0] for owner, entry in entries() if owner == module.__name__}
    assert stated == set(module.__all__)


def test_a_checkpoint_has_the_stated_format_and_keys(tmp_path):
    formats = API.partition("## Stored formats")[2]
    stated = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (.*?) \|", formats, re.M))))
    assert f"format {checkpoint.FORMAT}," in formats
    result = run(
        "main.py --env CartPole-v1 --workers 1 --max-episodes 3 --test-episodes 1", tmp_path
    )
    assert result.returncode == 0, result.stderr
    latest, best = (
        torch.load(tmp_path / f"trained_models/CartPole-v1{end}", weights_only=True)
        for end in (".dat", ".best.dat")
    )
    assert latest["format"] == best["format"] == checkpoint.FORMAT
    assert set(best) <= set(latest) == stated


def test_every_feature_is_explained():
    stated = set(re.findall(r"`(\w+)`", (ROOT / "docs/environments.md").read_text()))
    stated |= {name.replace("ROLE", role) for name in stated for role in ROLES}
    assert {re.sub("_(pooled|output)$", "", name) for name in ALL_FEATURES} <= stated


@pytest.fixture(scope="module")
def parsers():
    """Each command's own, caught as it is about to read the command line."""

    def catch(parser, argv=None):
        raise SystemExit(parser)

    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FlagParser, "read", catch)
        patch.setattr(os, "environ", dict(os.environ))
        patch.setattr(sys, "path", list(sys.path))
        for command in COMMANDS:
            patch.setattr(sys, "argv", ["lrpilot", command])
            with pytest.raises(SystemExit) as caught:
                cli.main()
            found[command] = caught.value.code
    return found


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        for i, word in enumerate(words):
            if word in SCRIPTS:
                yield SCRIPTS[word], words[i + 1 :]
            elif word == "lrpilot":
                yield words[i + 1], words[i + 2 :]


def test_the_commands_that_are_shown_are_accepted(parsers):
    shown = [each for page in MANUAL for each in commands(page)]
    assert {command for command, _ in shown} == set(COMMANDS)
    for command, words in shown:
        assert parsers[command].read(words)[1] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_takes_an_empty_value(command, parsers):
    parser, path = parsers[command], ["a.dat"] * (command in ("test", "report"))
    for action in parser._actions:
        if action.option_strings and action.nargs != 0:
            flag = action.option_strings[0]
            (problem,) = parser.read([*path, flag, *["1"] * (action.nargs == "+"), ""])[1]
            assert problem == f"{flag} has an empty value. Give it one, or leave it out."
    if path:
        with pytest.raises(ValueError, match="is empty"):
            parser.read([""])


@each_page
def test_a_flag_in_the_text_exists(page, parsers):
    spans = re.findall("`([^`]*)`", BLOCK.sub("", page.read_text()))
    ours = [span for span in spans if span.startswith(("--", "lrpilot ", "python main.py"))]
    known = " ".join(parser.format_help() for parser in parsers.values())
    if page.name == "results.md":  # it also names the flags of benchmarks
        ours = [span for span in ours if not span.startswith("--")]
    assert set(re.findall(FLAG, " ".join(ours))) <= set(re.findall(FLAG, known))


@pytest.mark.parametrize("name", ["README.md", "docs/using.md"])
def test_the_examples_learn(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trained_models").mkdir()  # as `python main.py` leaves it
    Path("trained_models/LRPilot-v0.best.dat").write_bytes(checkpoint.SHIPPED.read_bytes())
    torch.manual_seed(0)
    names = {}
    for code in blocks(ROOT / name, "python")[:2]:
        exec(code, names)
        assert names["loss"] < 0.2  # untrained, they are at 0.3 and 0.7
        assert names.get("scheduler", names["optimizer"]).finished


@each_page
def test_the_imports_of_an_example_work(page):
    for code in blocks(page, "python"):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ImportFrom):
                module = importlib.import_module(node.module)
                assert all(hasattr(module, alias.name) for alias in node.names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, CHANGELOG], ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = Path(page.parent, path or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
