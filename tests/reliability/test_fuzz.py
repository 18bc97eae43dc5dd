"""Stored bytes, mangled by a seeded fuzzer, give a result or a CheckpointError, in bounded memory.

Most mutations get valid checksums again, or they would never reach the parsers behind those.
"""

import json
import random
import resource
import struct
import warnings
import zlib
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
import xxhash

import flashckpt
from flashckpt import Checkpointer, CheckpointError
from flashckpt.state import values
from flashckpt_proto.formats import index, manifest, slot
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.storage import local
from harness import Job, hooks

ROUNDS = pytest.mark.parametrize("rounds", [600, pytest.param(50_000, marks=pytest.mark.long)])
NUMBERS = [0, 1, -1, 2, 7, 255, 2**20, 2**31, 2**40, 2**55, 2**63 - 1, -(2**63)]
ODD = [
    *NUMBERS,
    10**30,
    1.5,
    float("inf"),
    None,
    True,
    "",
    "../../x",
    "float32",
    "list",
    [],
    {},
    [[]],
    [2**40] * 2,
]


def mangle(data, choices):
    data = bytearray(data)
    for _ in range(choices.choice([1, 1, 2, 8])):
        at, kind = choices.randrange(len(data) or 1), choices.randrange(6)
        if kind == 0:
            del data[at : at + choices.choice([1, 8, len(data)])]
        elif kind == 1:
            data[at : at + 1] = choices.randbytes(1)
        else:
            data[at // 8 * 8 : at // 8 * 8 + 8] = struct.pack("<q", choices.choice(NUMBERS))
    return bytes(data)


def mangle_json(document, choices):
    if not (isinstance(document, list | dict) and document) or choices.random() < 0.15:
        return choices.choice(ODD)
    key = choices.choice(list(document) if isinstance(document, dict) else range(len(document)))
    document = document.copy()
    if choices.random() < 0.1:
        del document[key]
    else:
        document[key] = mangle_json(document[key], choices)
    return document


def mangle_index(data, choices):
    magic, version, columns, *lengths = index.HEAD.unpack_from(data)
    ends = np.cumsum([index.HEAD.size, *lengths])
    sections = [data[start:end] for start, end in zip(ends, ends[1:])]  # noqa: RUF007
    which = choices.choice([0, 1, 1, 1, 2, 2, 3, 4, 5, None])
    if which == 1:
        schema = mangle_json(json.loads(zlib.decompress(sections[1])), choices)
        sections[1] = zlib.compress(json.dumps(schema).encode())
    elif which == 2:
        sections[2] = zlib.compress(mangle(zlib.decompress(sections[2]), choices))
    elif which is not None:
        sections[which] = mangle(sections[which], choices)
    body = b"".join([index.HEAD.pack(magic, version, columns, *map(len, sections)), *sections])
    body = mangle(body, choices) if which is None else body
    return body + xxhash.xxh3_64_digest(body)


def mangle_manifest(data, choices):
    document = json.loads(data)
    del document["checksum"]
    mangled = mangle_json(document, choices)
    return manifest._dump(mangled) if isinstance(mangled, dict) else mangle(data, choices)


def state():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    plain = {(1, b"k"): [torch.ones(2), None], "array": np.ones(9000), "set": {1}, "empty": torch.ones(0)}
    return {"model": model, "optimizer": optimizer, "tied": model.weight, "plain": plain}


def fuzz(rounds, attempt):
    """In a process of its own, where a large allocation fails."""

    def job(_):
        torch.ones(1000).sum()
        limit = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        warnings.simplefilter("ignore")
        refused = 0
        for seed in range(rounds):
            try:
                attempt(random.Random(seed))
            except CheckpointError:
                refused += 1
            except BaseException:
                print(f"seed {seed}")
                raise
        return refused

    with Job(1, job, group=False) as running:
        assert running.results(timeout=3000)[0] > rounds / 4


@ROUNDS
@pytest.mark.parametrize(("kind", "mangler"), [("index", mangle_index), ("manifest.json", mangle_manifest)])
def test_a_step_folder(folder, rounds, kind, mangler):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, state())
    (file,) = folder.glob(f"step-1/*.{kind}")
    sound = file.read_bytes()

    def attempt(choices):
        with file.open("r+b") as mangled:
            mangled.write(mangler(sound, choices))
            mangled.truncate()
        flashckpt.load(folder, choices.choice([lambda: None, state])(), strict=False)

    fuzz(rounds, attempt)


@ROUNDS
def test_a_slot_header(rounds):
    sound = memoryview(bytearray(slot.HEADER_BYTES))
    slot.write(
        sound, slot.State.SEALED, pb.SlotRecord(run=pb.Run(directory="/a"), seal=pb.Seal(node_ranks=[0]))
    )
    sound = bytes(sound).rstrip(b"\0") + b"\0"

    def attempt(choices):
        fixed = slot._FIXED
        record = mangle(sound[fixed.size :], choices)
        valid = (
            fixed.pack(*fixed.unpack_from(sound)[:4], len(record), xxhash.xxh3_64_intdigest(record)) + record
        )
        slot.read("slot", choices.choice([valid, mangle(sound, choices)]))

    fuzz(rounds, attempt)


@ROUNDS
def test_a_plain_value(rounds):
    samples = [
        np.ones((2, 2)),
        np.float32(1),
        torch.ones(2),
        torch.nn.Parameter(torch.ones(1)),
        torch.Size([1]),
    ]
    samples += [{1: b"x"}, {2**70}, range(3), 1j, bytearray(b"a"), torch.device("cpu"), torch.int8]
    sound = [values.encode(sample, allow_pickle=False) for sample in samples]

    def attempt(choices):
        data = choices.choice(sound)
        end = 4 + int.from_bytes(data[:4], "little")
        document = mangle_json(json.loads(data[4:end]), choices)
        if isinstance(document, dict) and choices.random() < 0.5:
            document = {
                choices.choice([*values._TAGS, "pickle", "bytes"]): body for body in document.values()
            }
        text = json.dumps(document).encode()
        values.decode("value", len(text).to_bytes(4, "little") + text + data[end:], allow_pickle=False)

    fuzz(rounds, attempt)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_hostile_pickle_does_not_run(folder, tmp_path):
    with Checkpointer(folder, allow_pickle=True) as checkpointer:
        checkpointer.save_checkpoint(1, {"value": Hostile(tmp_path / "ran")})
    with pytest.raises(CheckpointError, match="allow_pickle"):
        flashckpt.load(folder)
    with Checkpointer(folder) as checkpointer, pytest.raises(CheckpointError, match="allow_pickle"):
        checkpointer.restore({"value": None})
    assert not (tmp_path / "ran").exists()


def test_no_text_in_a_manifest_becomes_a_path(folder, monkeypatch):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, {"t": torch.ones(1)})
    (file,) = folder.glob("step-1/*.manifest.json")
    document, opened = json.loads(file.read_bytes()), []
    del document["checksum"]

    def note(name, real, arguments):
        opened.extend(arguments[:1] * isinstance(arguments[0], str))
        return real(*arguments)

    monkeypatch.setattr(local, "os", hooks.Os(note))
    for key in document:
        file.write_bytes(manifest._dump({**document, key: "../../outside"}))
        with suppress(CheckpointError):
            flashckpt.load(folder)
    assert opened
    assert all(path.startswith(str(folder)) and ".." not in path for path in opened)
