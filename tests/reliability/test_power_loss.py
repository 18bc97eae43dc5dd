"""Power fails after every prefix of the real file operations, and what was not synced may be gone."""

import os
import pickle
import re
import tempfile
from pathlib import Path

import pytest

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError
from flashckpt_proto.errors import AbsentError
from flashckpt_proto.storage import local
from harness import hooks
from harness.states import assert_same, stamped


class File:
    def __init__(self):
        self.synced, self.data = b"", b""


class Directory:
    def __init__(self):
        self.synced, self.entries, self.unsynced = {}, {}, []

    def change(self, changes):
        """One atomic change: names to what they now stand for, or to None."""
        self.unsynced.append(changes)
        self.entries.update(changes)


class Disk:
    """Data is durable after its file's fsync, and a name after its folder's. Until then, in any order."""

    def __init__(self, root):
        self._root, self._top = Path(root), Directory()

    def apply(self, call, path, *arguments):
        path = Path(path)
        if call == "fsync":
            found = self._find(path)
            if isinstance(found, File):
                found.synced = found.data
            else:
                found.synced, found.unsynced = dict(found.entries), []
        elif call == "pwrite":
            file, (data, at) = self._find(path), arguments
            file.data = file.data[:at].ljust(at, b"\0") + data + file.data[at + len(data) :]
        elif call == "open" and self._find(path):
            self._find(path).data = b"" if arguments[0] & os.O_TRUNC else self._find(path).data
        elif call == "replace":
            self._find(path.parent).change({path.name: None, Path(arguments[0]).name: self._find(path)})
        else:
            made = {"open": File(), "mkdir": Directory(), "unlink": None, "rmdir": None}[call]
            self._find(path.parent).change({path.name: made})

    def images(self):
        """What a power loss may leave: of the unsynced changes none, all, any one, or all but one."""
        changes = list(self._unsynced(self._top))
        choices = [
            set(),
            set(changes),
            *({one} for one in changes),
            *(set(changes) - {one} for one in changes),
        ]
        return {frozenset(self._files(self._top, "", kept)) for kept in choices}

    def _find(self, path):
        found = self._top
        for name in path.relative_to(self._root).parts:
            found = found.entries.get(name)
        return found

    def _unsynced(self, directory):
        yield from map(id, directory.unsynced)
        for child in directory.entries.values():
            if isinstance(child, Directory):
                yield from self._unsynced(child)

    def _files(self, directory, prefix, kept):
        entries = dict(directory.synced)
        for change in directory.unsynced:
            entries.update(change if id(change) in kept else {})
        for name, child in entries.items():
            if isinstance(child, File):
                yield prefix + name, child.synced
            elif child:
                yield from self._files(child, f"{prefix}{name}/", kept)


@pytest.fixture
def recording(tmp_path, node, monkeypatch):
    """The file operations of a run with new steps, a replaced one, pruning and a closing write."""
    log, root = tmp_path / "log", tmp_path / "disk"
    root.mkdir()
    node.start_agent(env=hooks.environment(hooks.record_calls, log), program=["-m", "flashckpt_agent"])
    with monkeypatch.context() as patch:
        patch.setattr(local, "os", hooks.recording_os(log))
        with Checkpointer(root / "runs/a", keep_last=1) as checkpointer:
            for version, step in enumerate([1, 2, 2], 1):
                checkpointer.save_checkpoint(step, stamped(version, size=100), DISK).wait()
                hooks.note(log, "success", version)
            checkpointer.save_checkpoint(3, stamped(4, size=100), MEMORY)
        hooks.note(log, "success", 4)
    with log.open("rb") as file:
        return root, [pickle.load(file) for _ in iter(lambda: file.peek(1), b"")]


def check(image, promised):
    files = dict(image)
    with tempfile.TemporaryDirectory(prefix="test-power-", dir="/dev/shm") as home:
        for name, data in files.items():
            Path(home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(home, name).write_bytes(data)
        try:
            loaded = flashckpt.load(Path(home, "runs/a"))
        except AbsentError:
            assert not promised
        else:
            assert_same(loaded, stamped(max(loaded["step"], promised), size=100))
    for name, data in files.items():
        if name.endswith("/.metadata"):  # stock PyTorch must find all that it names
            wanted = re.findall(rb"save-[\d-]+\.rank-\d+\.distcp", data)
            assert wanted
            assert all(files.get(f"{Path(name).parent}/{file.decode()}") for file in wanted)


def survive_every_power_loss(root, operations):
    disk, promised, checked = Disk(root), 0, set()
    for call, *arguments in operations:
        if call == "success":
            (promised,) = arguments
        else:
            disk.apply(call, *arguments)
        for image in disk.images():
            if (image, promised) not in checked:
                checked.add((image, promised))
                check(image, promised)
    return len(checked)


def test_a_disk_save_that_reported_success_survives_and_nothing_is_torn(recording):
    states = survive_every_power_loss(*recording)
    assert states > 50
    print(f"{len(recording[1])} operations, {states} distinct states of the disk")


def test_each_kind_of_fsync_is_needed(recording):
    root, operations = recording
    for synced in (
        r"\.distcp",
        r"\.index\.tmp-\w+",
        r"\.metadata\.tmp-\w+",
        r"\.json\.tmp-\w+",
        r"step-\d",
        "runs/a",
        "runs",
    ):
        without = [
            entry for entry in operations if not (entry[0] == "fsync" and re.search(f"{synced}$", entry[1]))
        ]
        assert len(without) < len(operations)
        with pytest.raises((AssertionError, CheckpointError, flashckpt.CheckpointWarning)):
            survive_every_power_loss(root, without)
