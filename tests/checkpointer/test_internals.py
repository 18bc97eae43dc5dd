"""The packages on top of the Checkpointer use its public methods and `internals`, and nothing private."""

import ast
from pathlib import Path

import flashckpt

PACKAGE = Path(flashckpt.__file__).parent
UPPER_PACKAGES = ("cli", "compat", "dcp", "integrations", "launcher")
CORE = ("*.py", "session/*.py", "save/saver.py", "save/completion/*.py", "restore/restorer.py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def private_members(tree):
    """Returns the private methods and attributes that a module's classes define."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and is_own(node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return set(filter(is_private, names))


def trespasses(tree, forbidden):
    """Returns the code that reads a `forbidden` name of another object, or imports a private one of ours."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in forbidden and not is_own(node):
            found.append(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("flashckpt"):
            found += [f"{node.module}.{alias.name}" for alias in node.names if is_private(alias.name)]
    return found


def core_members():
    files = [path for pattern in CORE for path in PACKAGE.glob(pattern)]
    return {"__exit__"}.union(*(private_members(ast.parse(path.read_text())) for path in files))


def test_no_upper_package_uses_a_private_part_of_the_core():
    forbidden = core_members()
    found = {
        str(path.relative_to(PACKAGE)): uses
        for package in UPPER_PACKAGES
        for path in (PACKAGE / package).rglob("*.py")
        if (uses := trespasses(ast.parse(path.read_text()), forbidden))
    }
    assert not found


def test_the_check_finds_a_trespass():
    code = "from flashckpt.liveness import _map\nself._session\nckpt._session.group\nckpt.__exit__()"
    found = trespasses(ast.parse(code), core_members())
    assert found == ["flashckpt.liveness._map", "ckpt._session", "ckpt.__exit__"]
