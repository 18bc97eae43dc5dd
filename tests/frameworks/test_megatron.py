"""Real Megatron-Core state dicts: in a Checkpointer, through `save` and `load`, and in its own format."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointWarning, MismatchError, UnsupportedValueError

pytestmark = pytest.mark.frameworks
EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False, "moe_token_dispatcher_type": "allgather"}


def calls(kind):
    from megatron.core import dist_checkpointing

    from flashckpt.integrations import megatron

    return {"stock": dist_checkpointing, "ours": megatron}[kind]


def train_and_save(_, kind, folder, layout):
    from megatron_gpt import Job

    job = Job(**layout)
    for step in (1, 2):
        job.train_step(step)
    folder.mkdir(parents=True, exist_ok=True)
    calls(kind).save(job.sharded_state(2), str(folder))
    losses = [job.train_step(step) for step in (3, 4, 5)]
    calls("ours").close()
    return losses


def resume(_, kind, folder, layout, save_again=None):
    from megatron_gpt import Job

    job = Job(**layout)
    assert job.resume(lambda state: calls(kind).load(state, str(folder), strict="raise_all")) == 2
    if save_again:
        calls("ours").save(job.sharded_state(2), save_again)
    losses = [job.train_step(step) for step in (3, 4, 5)]
    calls("ours").close()
    return losses


def tensors_of(folder):
    return {key: value for key, value in flashckpt.load(folder).items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"pp": 2}, {}, {"sharding": "dp_reshardable"}, {"tp": 2, "distributed": False}],
    ids=["TP", "PP", "DP", "DP buckets", "plain optimizer"],
)
def test_either_tool_resumes_the_others_folder_bit_for_bit(ranks, tmp_path, layout):
    for writer, readers in (("stock", ["ours"]), ("ours", ["ours", "stock"])):
        folder = tmp_path / writer / "iter_0000002"
        expected = ranks(2, train_and_save, writer, folder, layout)
        assert [ranks(2, resume, reader, folder, layout) for reader in readers] == [expected] * len(readers)
    assert not (tmp_path / "stock/_flashckpt").exists()


@pytest.mark.parametrize(
    ("before", "size", "after"),
    [
        ({"tp": 2}, 2, {"pp": 2}),
        ({}, 1, {}),
        ({"pp": 2}, 4, {"tp": 2}),
        ({"ep": 2, **EXPERTS}, 4, {"ep": 4, **EXPERTS}),
    ],
    ids=["TP to PP", "DP 2 to 1", "PP to TP and DP", "EP 2 to 4"],
)
def test_a_save_moves_between_layouts(ranks, tmp_path, before, size, after):
    first, second = tmp_path / "first/iter_2", tmp_path / "second/iter_2"
    expected = ranks(2, train_and_save, "ours", first, before)[-1]
    assert ranks(size, resume, "ours", first, after, second)[-1] == pytest.approx(expected, rel=1e-4)
    saved, restored = tensors_of(first), tensors_of(second)
    assert len(saved) > 30
    torch.testing.assert_close(restored, saved, rtol=0, atol=0)


def test_a_vocabulary_may_be_padded_to_another_size(ranks, folder):
    def job(_, vocabulary):
        from megatron_gpt import Job

        state = calls("ours").load(
            {"model": Job(tp=2, vocabulary=vocabulary).gpt.sharded_state_dict()}, folder
        )
        return state["model"]["embedding.word_embeddings.weight"].numpy()

    ranks(1, train_and_save, "ours", folder / "iter_2", {})
    saved = tensors_of(folder)["embedding.word_embeddings.weight"]
    assert torch.equal(
        torch.from_numpy(np.vstack(ranks(2, job, 600))), torch.cat([saved, torch.zeros(344, 128)])
    )
    assert torch.equal(torch.from_numpy(np.vstack(ranks(2, job, 200))), saved[:200])


def test_each_node_resumes_a_checkpointers_state_from_its_own_memory(ranks, folder, nodes):
    def job(rank, is_restart):
        from megatron_gpt import Job

        def restored(state):
            state |= others
            assert ckpt.restore(state).source == "memory"
            return state

        job, ckpt = Job(sharding="dp_reshardable"), Checkpointer(folder, rescue=False)
        others = {
            "rng": flashckpt.RngState(),
            "ema": {"small": torch.zeros(3), "large": torch.zeros(1 << 16)},
        }
        ema = list(others["ema"].values())
        if is_restart:
            assert job.resume(restored) == 2
        else:
            for step in (1, 2):
                job.train_step(step)
                torch._foreach_add_(ema, rank + 1)
                ckpt.save_checkpoint(step, job.sharded_state(step) | others, MEMORY).wait()
        with pytest.raises(UnsupportedValueError, match="sharded_state_dict"):
            Checkpointer(folder / "other").save_checkpoint(1, {"optimizer": job.optimizer})
        return (
            [job.train_step(step) for step in (3, 4)],
            torch.rand(1).item(),
            [each.sum().item() for each in ema],
        )

    machines = nodes(2)
    assert ranks(machines, job, False) == ranks(machines, job, True)


def test_objects_factories_and_strictness_behave_as_in_megatron(ranks, tmp_path):
    def state_of(rank, fill, **more):
        from megatron.core.dist_checkpointing import mapping

        def build(key, data, replica_id, _):
            return {"turned": mapping.ShardedTensor.from_rank_offsets(key, data.T.contiguous(), (0, rank, 2))}

        copied = mapping.ShardedTensorFactory(
            "copied", torch.arange(6.0).view(2, 3) * fill, build, lambda s: s["turned"].T
        )
        shared = mapping.ShardedTensor.from_rank_offsets(
            "shared", torch.full((4,), 1.0 * fill), replica_id=rank
        )
        return {
            "list": [
                {"own": mapping.ShardedObject("own", {"seed": rank * fill}, (2,), (rank,)), "plain": fill}
            ],
            7: {"copied": copied, "shared": shared, "local": mapping.LocalNonpersistentObject(fill)},
            **{
                key: mapping.ShardedTensor.from_rank_offsets(key, torch.ones(2), (0, rank, 2)) for key in more
            },
            f"only in {fill}": (1, 2),
        }

    def job(rank):
        found = {}
        for kind in ("stock", "ours"):
            (folder := tmp_path / kind / "iter_1").mkdir(parents=True, exist_ok=True)
            calls(kind).save(state_of(rank, 3, saved=1), str(folder), content_metadata={"version": 2})
            load = partial(calls(kind).load, checkpoint_dir=str(folder))
            found[kind] = load(state_of(rank, 0)), load(state_of(rank, 0, asked=1), strict="return_all")
            assert calls(kind).load_content_metadata(str(folder)) == {"version": 2}
        assert repr(sorted(found["ours"][0].items(), key=str)).count("tensor") == 2
        for ours, stock in (
            (found["ours"][0], found["stock"][0]),
            (found["ours"][1][0], found["stock"][1][0]),
        ):
            torch.testing.assert_close(ours, stock)
        assert found["ours"][1][1:] == found["stock"][1][1:] == ({"saved"}, {"asked"})
        for strict, state in (
            ("assume_ok_unexpected", state_of(rank, 0, asked=1)),
            ("raise_all", state_of(rank, 0)),
        ):
            with pytest.raises(MismatchError, match=r"asked|saved"):
                load(state, strict=strict)
        with pytest.warns(CheckpointWarning, match="differ in asked"):
            load(state_of(rank, 0, asked=1), strict="log_unexpected")

    ranks(2, job)


def test_a_rescued_save_is_megatrons_too_and_pruning_leaves_no_folder(ranks, folder):
    def job(_):
        from megatron_gpt import Job

        ours, job = calls("ours"), Job(tp=2)
        ours.configure(keep_last=1, overlap=True)
        assert ours.latest(folder) is None
        job.train_step(1)
        with pytest.warns(CheckpointWarning, match="overlap=True cannot.*Megatron"):
            ours.save(job.sharded_state(1), folder / "iter_1")
        ours.save(job.sharded_state(2), folder / "iter_2", async_sharded_save=True).execute_sync()
        assert calls("stock").check_is_distributed_checkpoint(str(folder / "iter_2"))
        ours.save(job.sharded_state(3), folder / "iter_3", storage=MEMORY)
        assert ours.latest(folder) == str(folder / "iter_3")
        ours.close()
        dist.barrier()
        return calls("stock").load_common_state_dict(str(folder / "iter_3"))["iteration"]

    assert ranks(2, job) == [3, 3]
    assert sorted(os.listdir(folder)) == ["_flashckpt", "iter_3"]


ASYNC_SAVE = """
import sys
from flashckpt.compat import nvrx
nvrx.install()
import megatron_gpt, torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.torch import HAVE_NVRX, get_async_strategy

assert HAVE_NVRX
dist.init_process_group("gloo")
job, queue = megatron_gpt.Job(tp=2), get_async_strategy("nvrx", "AsyncCallsQueue")[1]()
for step in (1, 2):
    job.train_step(step)
request = dist_checkpointing.save(job.sharded_state(2), sys.argv[1], async_sharded_save=True)
queue.schedule_async_request(request)
megatron_gpt.crash_option.say([job.train_step(step) for step in (3, 4, 5)])
assert queue.maybe_finalize_async_calls(blocking=True) == [0]
queue.close()
"""


def test_megatrons_own_asynchronous_save_runs_on_the_nvrx_layer(
    ranks, environment_of, folder, tmp_path, cold_starts
):
    (script := tmp_path / "job.py").write_text(ASYNC_SAVE)
    (save := folder / "iter_2").mkdir(parents=True)
    path = os.pathsep.join(map(str, [*environment_of("megatron"), os.environ.get("PYTHONPATH", "")]))
    command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, "--nproc-per-node=2", script, save], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "CheckpointWarning" not in done.stderr, done.stderr
    assert list(save.glob("*.manifest.json"))
    for reader in ("stock", "ours"):
        assert str(ranks(2, resume, reader, save, {"tp": 2})[-1]) in done.stdout


def test_a_run_that_megatron_began_goes_on_from_its_newest_save(ranks, folder):
    def job(rank):
        from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

        def state(value, dtype=torch.float32):
            data = torch.full((4,), value, dtype=dtype)
            return {"w": ours.ShardedTensor.from_rank_offsets("w", data, (0, rank, 2))}

        def save_as_stock(step):
            (folder / f"iter_{step}").mkdir(parents=True, exist_ok=True)
            calls("stock").save(state(step), f"{folder}/iter_{step}")
            dist.barrier()

        ours, queue = calls("ours"), AsyncCallsQueue()
        save_as_stock(10)
        assert ours.latest(folder) == f"{folder}/iter_10"
        queue.schedule_async_request(ours.save(state(20), folder / "iter_20", async_sharded_save=True))
        queue.close()
        assert ours.latest(folder) == f"{folder}/iter_20"
        ours.close()
        save_as_stock(30)
        assert ours.load(state(0, torch.bfloat16), folder)["w"].tolist() == [30] * 4
        with pytest.warns(CheckpointWarning, match="iter_30 moved"):
            ours.save(state(21), folder / "iter_21", storage=MEMORY)
        assert ours.latest(folder) == f"{folder}/iter_21"
        assert ours.check_is_distributed_checkpoint(folder / "iter_21")
        ours.close()

    ranks(2, job)
    assert flashckpt.load(folder / "replaced/iter_30")["w"].tolist() == [30] * 8
