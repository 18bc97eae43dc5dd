"""By default, frozen weights are in every save and on the storage once."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import flashckpt
from flashckpt import MEMORY, Checkpointer, DamagedError
from harness import die, run_ranks
from harness.peers import flip
from harness.states import assert_same, train, with_frozen_base

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def frozen_files(folder):
    return sorted(folder.glob("*/*.frozen.distcp"))


def copies(folder):
    return len({file.stat().st_ino for file in frozen_files(folder)})


def as_stock_reads(step_folder):
    dcp_to_torch_save(step_folder, file := step_folder.parent / "stock.pt")
    return dict(torch.load(file, weights_only=False)["model"])


def agent_with(node, patch):
    node.start_agent(program=["-c", f"import flashckpt_agent.__main__ as agent, os\n{patch}\nagent.main()"])


def test_saves_share_one_file_across_pruning_and_restarts_and_each_folder_is_whole(folder, node, tmp_path):
    model = with_frozen_base()
    optimizer = torch.optim.Adam(model[1].parameters())
    for steps in ((0, 1, 2), (3, 4)):
        with Checkpointer(folder, keep_last=3) as ckpt:
            for step in steps:
                train(model, optimizer, steps=min(step, 1), width=600)  # the optimizer's state appears later
                ckpt.save_checkpoint(step, {"model": model, "optimizer": optimizer})
        node.wipe()
    assert (len(frozen_files(folder)), copies(folder)) == (3, 1)
    shutil.copytree(folder / "step-4", tmp_path / "copy")
    shutil.rmtree(folder)
    assert_same(flashckpt.load(tmp_path / "copy")["model"], model.state_dict())
    assert_same(as_stock_reads(tmp_path / "copy"), dict(model.state_dict()))
    subprocess.run([sys.executable, "-m", "flashckpt", "verify", tmp_path / "copy"], check=True)


def test_a_frozen_weight_that_changes_is_saved_and_the_earlier_saves_keep_theirs(folder):
    model, expected = with_frozen_base(), {}
    with Checkpointer(folder) as ckpt:
        for step in (1, 2, 3, 4):
            if step == 3:
                model[0].weight.data[-1, -1] += 1
            expected[step] = model[0].weight.data.clone()
            ckpt.save_checkpoint(step, {"model": model})
    assert copies(folder) == 2
    for step, weight in expected.items():
        assert_same(flashckpt.load(folder, step=step)["model"]["0.weight"], weight)


def test_freezing_and_thawing_show_at_the_next_save_and_only_frozen_saves_have_version_2(folder):
    model = with_frozen_base()
    with Checkpointer(folder) as ckpt:
        for step, is_frozen in enumerate([False, True, False]):
            model[0].requires_grad_(not is_frozen)
            ckpt.save_checkpoint(step, {"model": model})
    assert [file.parent.name for file in frozen_files(folder)] == ["step-1"]
    assert [json.loads(file.read_text())["version"] for file in sorted(folder.glob("*/*.json"))] == [1, 2, 1]


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_file_is_named_and_is_not_handed_on(folder, harm, restarts):
    model, ckpt = with_frozen_base(), Checkpointer(folder)
    ckpt.save_checkpoint(1, {"model": model}).wait()
    (file,) = frozen_files(folder)
    {
        "flip": lambda: flip(file, 1_200_000),
        "truncate": lambda: file.write_bytes(b"x"),
        "delete": file.unlink,
    }[harm]()
    with pytest.raises(DamagedError, match=file.name):
        flashckpt.load(folder)
    if restarts:
        ckpt.close()
        ckpt = Checkpointer(folder)
    with ckpt:
        ckpt.save_checkpoint(2, {"model": model})
    assert_same(flashckpt.load(folder / "step-2")["model"], model.state_dict())


def test_rot_that_a_restore_has_met_is_not_handed_on(folder):
    model = with_frozen_base()
    with Checkpointer(folder) as ckpt:
        for step, storage in enumerate(["disk", "memory", "memory"], 1):
            ckpt.save_checkpoint(step, {"model": model}, storage).wait()
        (file,) = frozen_files(folder)
        before = file.stat()
        flip(file, 1_200_000)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(DamagedError):
            ckpt.restore({"model": with_frozen_base()}, step=1)
        ckpt.save_checkpoint(4, {"model": model})
    assert_same(flashckpt.load(folder / "step-4")["model"], model.state_dict())


def test_a_file_system_without_hard_links_gets_whole_files(folder, node):
    agent_with(node, f"def link(*_): raise OSError({errno.EPERM}, 'no links')\nos.link = link")
    model = with_frozen_base()
    with Checkpointer(folder) as ckpt:
        for step in (1, 2, 3):
            ckpt.save_checkpoint(step, {"model": model})
    assert copies(folder) == 3
    assert_same(flashckpt.load(folder)["model"], model.state_dict())


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_each_rank_of_two_nodes_stores_its_share_once(folder, nodes, wrapper):
    def job(rank):
        model = with_frozen_base()
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif wrapper == "fsdp1":
            policy = ModuleWrapPolicy([torch.nn.Linear])
            model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        else:
            fully_shard(model)
        with Checkpointer(folder) as ckpt:
            for step in (1, 2, 3):
                ckpt.save_checkpoint(step, {"model": model})
            assert ckpt.restore({"model": model}).source == "memory"

    run_ranks(nodes(2), job)
    expected = with_frozen_base().state_dict()
    assert (len(frozen_files(folder)), copies(folder)) == (6, 2)
    assert sum(file.stat().st_size for file in frozen_files(folder)) < 3.1 * expected["0.weight"].nbytes
    for found in (flashckpt.load(folder)["model"], as_stock_reads(folder / "step-3")):
        assert_same({key: found[key] for key in expected}, dict(expected))


COUNT_SENT_BYTES = """from flashckpt_proto.peers.connection import Connection
send = Connection.send_bytes
def counted(self, data):
    with open(os.environ["DISK_FAULTS"] + "/sent", "a") as file:
        print(len(data), file=file)
    send(self, data)
Connection.send_bytes = counted"""


def test_a_replica_gets_only_the_blocks_that_its_holder_lacks(folder, nodes):
    def job(rank, saves):
        model = torch.nn.parallel.DistributedDataParallel(with_frozen_base(0 if saves else 1, width=1200))
        ckpt = Checkpointer(folder, replicas=1, rescue=False)
        restored = ckpt.restore({"model": model})
        for step in range(1, saves + 1):
            model.module[0].weight.data[0, 0] = step // 4
            ckpt.save_checkpoint(step, {"model": model}, MEMORY).wait()
        dist.barrier()
        return die() if saves else (restored.step, restored.source, model.module[0].weight.data)

    kept, lost = nodes(2)
    agent_with(lost, COUNT_SENT_BYTES)
    run_ranks([kept, lost], job, 6)
    expected = with_frozen_base(width=1200)[0].weight.data
    expected[0, 0] = 1
    assert expected.nbytes < sum(map(int, (lost.root / "sent").read_text().split())) < 1.3 * expected.nbytes
    lost.wipe()
    step, source, weight = run_ranks([kept, lost], job, 0)[1]
    assert (step, source) == (6, "peer")
    assert_same(weight, expected)
