"""Reading someone else's checkpoint runs none of its code, and stays in its folder."""

import argparse
import os
import pickle
import random
import zipfile
from contextlib import suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: dcp.save(state, checkpoint_id=path),
    ],
    ids=["file", "legacy file", "dcp"],
)
def test_a_pickle_runs_only_with_allow_pickle(folder, tmp_path, save):
    save({"w": torch.ones(2), "value": MakesAFolder(tmp_path / "ran")}, folder)
    for state in (None, {"w": torch.zeros(2), "value": None}):
        with pytest.raises(CheckpointError, match="allow_pickle=True"):
            flashckpt.load(folder, state)
    assert not (tmp_path / "ran").exists()
    assert flashckpt.load(folder, allow_pickle=True)["w"].tolist() == [1, 1]
    assert (tmp_path / "ran").exists()


def test_a_dcp_value_that_is_not_asked_for_is_not_read(folder, tmp_path):
    dcp.save({"w": torch.ones(2), "value": MakesAFolder(tmp_path / "ran")}, checkpoint_id=folder)
    flashckpt.load(folder, state := {"w": torch.zeros(2)})
    assert state["w"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


def test_metadata_never_runs(folder, tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=folder)
    edit_metadata(folder, lambda metadata: setattr(metadata, "planner_data", MakesAFolder(tmp_path / "ran")))
    assert flashckpt.load(folder, allow_pickle=True)["w"].tolist() == [1, 1]
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(CheckpointError, match=r"\.metadata is damaged"):
        flashckpt.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_change_a_class_that_is_allowed(folder):
    with zipfile.ZipFile(folder, "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02cargparse\nNamespace\nN}X\x04\0\0\0markK\x01s\x86b.")
    with pytest.raises(CheckpointError, match="damaged"):
        flashckpt.load(folder)
    assert not hasattr(argparse.Namespace, "mark")


@pytest.mark.parametrize(
    "name", ["../other/__0_0.distcp", "{other}/__0_0.distcp", "a/../../other/__0_0.distcp"]
)
def test_metadata_cannot_name_a_file_outside_its_folder(folder, tmp_path, name):
    for path in (folder, tmp_path / "other"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=path)

    def redirect(metadata):
        for info in metadata.storage_data.values():
            info.relative_path = name.format(other=tmp_path / "other")

    edit_metadata(folder, redirect)
    with pytest.raises(CheckpointError, match="outside its folder"):
        flashckpt.load(folder, allow_pickle=True)


@pytest.mark.parametrize("chunk_too", [False, True])
def test_a_shape_that_no_bytes_back_is_not_allocated(folder, chunk_too):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=folder)

    def inflate(metadata):
        described = metadata.state_dict_metadata["w"]
        described.size = torch.Size([1 << 36])
        described.chunks[0].sizes = described.size if chunk_too else described.chunks[0].sizes

    edit_metadata(folder, inflate)
    with pytest.raises(CheckpointError, match="shorter than" if chunk_too else "No rank saved w"):
        flashckpt.load(folder)


@pytest.mark.parametrize("content", [b"", b"some text", b"PK\x03\x04"])
def test_a_file_that_is_no_checkpoint(folder, content):
    folder.write_bytes(content)
    with pytest.raises(CheckpointError, match="unknown format"):
        flashckpt.load(folder)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_changed_bytes_give_our_error_or_a_result(folder, name):
    dcp.save({"a": {"w": torch.ones(2, 3)}, "b": [1, 2]}, checkpoint_id=folder)
    sound, chance, refused = (folder / name).read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(sound)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        (folder / name).write_bytes(data)
        refused += 1
        with suppress(CheckpointError):
            flashckpt.load(folder)
            refused -= 1
    assert refused > 30
