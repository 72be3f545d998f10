"""Digests of the code that decides a stored run. Comments, docstrings and layout do not count.

Keys are made of code and not of data, whose last bits differ between processors.
"""

import ast
import functools
import hashlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCHEDULER = ("control/*.py", "watch/*.py", "steering.py", "scheduler.py", "checkpoint.py")
OPTIMIZER = (*SCHEDULER, "optim/*.py", "pilot.py")


def digest(*values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _parsed(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        documented = ast.Module | ast.ClassDef | ast.FunctionDef
        if isinstance(node, documented) and ast.get_docstring(node):
            node.body = node.body[1:]
    return tree


def of_package(patterns, root=ROOT):
    paths = [path for pattern in patterns for path in sorted(root.glob(f"lrpilot/{pattern}"))]
    return digest(*(ast.unparse(_parsed(path)) for path in paths))


@functools.cache
def _definitions(path):
    """The statement that binds each of a module's names."""
    found = {}
    for node in _parsed(path).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            bound = (part for target in node.targets for part in ast.walk(target))
            found |= {part.id: node for part in bound if isinstance(part, ast.Name)}
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("benchmarks."):
            found |= {alias.name: node for alias in node.names}
    return found


def of_recipe(module, name, root=ROOT):
    """Of a function and all that it reaches among the benchmarks, but not of its neighbours."""
    reached, waiting = {}, [(module, name)]
    while waiting:
        module, name = place = waiting.pop()
        node = _definitions(root / f"{module.replace('.', '/')}.py").get(name)
        if isinstance(node, ast.ImportFrom):
            waiting.append((node.module, name))
        elif node is not None and place not in reached:
            reached[place] = ast.unparse(node)
            waiting += [(module, n.id) for n in ast.walk(node) if isinstance(n, ast.Name)]
    return digest(*sorted(reached.values()))
