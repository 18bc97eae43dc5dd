"""Only the ledger writes its own state, and it does no I/O, so the model tests see every transition."""

import ast
import dataclasses
from pathlib import Path

import flashckpt_agent
from flashckpt_agent.ledger import Ledger, Save, Slot
from flashckpt_proto.rpc import agent_pb2 as pb

PACKAGE = Path(flashckpt_agent.__file__).parent
FIELDS = {
    *vars(Ledger(pb.Run())),
    *(field.name for kind in (Save, Slot) for field in dataclasses.fields(kind)),
}
MUTATORS = {"add", "append", "clear", "discard", "pop", "remove", "setdefault", "update"}


def writes(code):
    """Returns the places where the code assigns or mutates a field of a ledger, a slot or a save."""
    targets = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            targets.append(node.value if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
            targets.append(node.func.value)
    return [
        ast.unparse(target)
        for target in targets
        if getattr(target, "attr", None) in FIELDS and ast.unparse(target.value) not in ("self", "run")
    ]


def test_no_field_is_written_from_outside():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "ledger"]
    assert {path.name: found for path in outside if (found := writes(path.read_text()))} == {}


def test_the_check_finds_a_write():
    code = "save.disk = 1\nledger.saves[1] = 2\nslot.readers.add(3)\nself.saves = 4\nprint(save.error)"
    assert sorted(writes(code)) == ["ledger.saves", "save.disk", "slot.readers"]
