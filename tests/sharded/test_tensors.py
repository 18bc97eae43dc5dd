"""State dicts that hold sharded tensors."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _shard
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, RngState
from flashckpt.restore.find.parts import RankPart
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.dtensors import local_boxes
from harness import KILLED, die, run_ranks
from harness.states import assert_same
from sharded.layouts import grid, line, mesh
from sharded.partitions import counting, holding, random_partition, random_shape

ROWS = (0, 1, 5, 6)


def spread(whole, over, *placements):
    return distribute_tensor(whole.clone(), over, placements, src_data_rank=None)


def blank(state):
    for tensor in state.values():
        tensor.to_local().detach().fill_(-1)
    return state


def locals_of(state):
    return {key: tensor.to_local().detach().clone() for key, tensor in state.items()}


def save(folder, state):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, state).wait()


def assert_refills(checkpointer, state, source="disk"):
    expected = locals_of(state)
    assert checkpointer.restore(blank(state)).source == source
    assert_same(locals_of(state), expected)


def assert_whole(folder, expected):
    assert_same(flashckpt.load(folder), expected)
    stock = {key: torch.full_like(tensor, -1) for key, tensor in expected.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(stock, checkpoint_id=folder / "step-1")
    assert_same(stock, expected)


def few_rows():
    return {f"rows{rows}": spread(counting((rows, 3)), line(), Shard(0)) for rows in ROWS}


def refill(rank, folder, make):
    with Checkpointer(folder) as checkpointer:
        assert_refills(checkpointer, make())


def test_fewer_rows_than_ranks_are_exact_and_a_rank_with_no_bytes_can_save(folder):
    run_ranks(4, lambda rank: save(folder, few_rows()))
    run_ranks(3, refill, folder, few_rows)
    assert_whole(folder, {f"rows{rows}": counting((rows, 3)) for rows in ROWS})


def test_random_partitions_restore_into_other_random_partitions(folder):
    shapes = [random_shape(random.Random(n)) for n in range(150)]

    def dealt(rank, world_size, sign):
        rng, state = random.Random(world_size), {}
        for n, shape in enumerate(shapes):
            boxes = [b for b in random_partition(rng, Box.whole(shape)) if rng.randrange(world_size) == rank]
            state[str(n)] = holding(sign * counting(shape), boxes, rank, world_size)
        return state

    def restore(rank):
        flashckpt.load(folder, state := dealt(rank, 2, -1))
        assert_same(*([found.parts for found in each.values()] for each in (state, dealt(rank, 2, 1))))

    run_ranks(3, lambda rank: save(folder, dealt(rank, 3, 1)))
    run_ranks(2, restore)
    assert_whole(folder, {str(n): counting(shape) for n, shape in enumerate(shapes)})


def fsdp_over_tp(whole, over):
    module = nn.Module()
    module.weight = nn.Parameter(spread(whole, over["inner"], Shard(0)))
    return fully_shard(module, mesh=over["outer"]).weight


def strided(sizes):
    """Thirteen rows on three by two ranks are the fewest that the two makers lay out differently."""
    state = {}
    for rows in sizes:
        whole = counting((rows, 4)).float()
        state[f"fsdp {rows}"] = fsdp_over_tp(whole, grid())
        state[f"distributed {rows}"] = spread(whole, grid(), _StridedShard(0, split_factor=2), Shard(0))
        state[f"lone {rows}"] = spread(whole, line(), _StridedShard(0, split_factor=2))
        state[f"crossed {rows}"] = spread(whole, grid(), _StridedShard(0, split_factor=3), Shard(1))
    return state


def test_strided_shards_are_exact_whoever_laid_them_out(folder):
    sizes = range(1, 26)

    def job(rank):
        state = strided(sizes)
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, state).wait()
            assert_refills(checkpointer, state, "memory")
            for rows in sizes:
                one, other = f"fsdp {rows}", f"distributed {rows}"
                state[one], state[other] = state[other], state[one]
            assert_refills(checkpointer, state, "memory")
        return [state[f"{maker} 13"].to_local().shape for maker in ("fsdp", "distributed")]

    assert any(one != other for one, other in run_ranks(6, job))
    kinds = ("fsdp", "distributed", "lone", "crossed")
    assert_whole(folder, {f"{kind} {rows}": counting((rows, 4)).float() for rows in sizes for kind in kinds})


def test_a_strided_shard_is_refused_where_its_rows_cannot_be_told_and_exact_elsewhere():
    def every_rank(_):
        refused = set()
        for rank in range(12):
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=12)
            over = init_device_mesh("cpu", (3, 4), mesh_dim_names=("outer", "inner"))
            for rows in range(13, 30):
                whole = counting((rows, 2)).float()
                distributed = spread(whole, over, _StridedShard(0, split_factor=4), Shard(0))
                for tensor in (fsdp_over_tp(whole, over), distributed):
                    try:
                        found = local_boxes(tensor)
                    except ValueError as error:
                        assert "leaves open which rows" in str(error)
                        refused.add(rows)
                    else:
                        assert all(map(torch.equal, found.parts, (box.of(whole) for box in found.spec.boxes)))
            dist.destroy_process_group()
            _clear_sharding_prop_cache()  # it would hand the next rank this one's mesh
        return refused

    (refused,) = run_ranks(1, every_rank, group=False)
    assert refused and all(rows % 4 for rows in refused)


class Diagonal(Placement):
    pass


def test_what_cannot_be_placed_is_refused_by_key_and_the_last_save_stays(folder):
    def unknown():
        tensor = spread(torch.ones(4), line(), Replicate())
        tensor._spec.placements = (Diagonal(),)
        return tensor

    def job(rank):
        good = {"odd": spread(torch.ones(4), line(), Shard(0))}
        unplaceable = {
            "Partial": DTensor.from_local(torch.ones(4), line(), [Partial()]),
            "Diagonal": unknown(),
            r"holds \(3,\)": DTensor.from_local(torch.ones(3), line(), [Shard(0)], shape=(4,), stride=(1,)),
        }
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, good, MEMORY).wait()
            for reason, tensor in unplaceable.items():
                with pytest.raises(CheckpointError, match=f"Cannot save odd: .*{reason}"):
                    checkpointer.save_checkpoint(2, {"odd": tensor}).wait()
                with pytest.raises(CheckpointError, match=f"odd cannot be filled, .*{reason}"):
                    checkpointer.restore({"odd": tensor})
            assert_refills(checkpointer, good, "memory")

    run_ranks(2, job)


def test_gaps_overlaps_and_disagreements_are_refused_by_key_and_never_committed(folder):
    def job(rank):
        whole = counting((6,))
        faults = {
            "gap": holding(whole, [Box((4 * rank,), (2,))], rank, 2),
            "overlap": holding(whole, [Box((2 * rank,), (4,))], rank, 2),
            "twice": holding(whole, [Box((0,), (3,))], rank, 2),
            "uneven": DTensor.from_local(torch.ones(2 + rank), line(), [Shard(0)]),
        }
        with Checkpointer(folder, rescue=False) as checkpointer:
            for step, (key, tensor) in enumerate(faults.items()):
                with pytest.raises(CheckpointError, match=f"of {key} leave a gap|share {key} disagree"):
                    checkpointer.save_checkpoint(step, {key: tensor}, DISK).wait()

    run_ranks(2, job)
    assert not list(folder.glob("*/*.manifest.json"))


def test_a_tensor_sharded_beyond_the_checkpointers_group_is_refused(folder):
    def job(rank):
        with Checkpointer(folder / str(rank), process_group=flashckpt.LOCAL) as checkpointer:
            with pytest.raises(CheckpointError, match=r"rows0: it is sharded over ranks that are not"):
                checkpointer.save_checkpoint(1, few_rows())
            checkpointer.save_checkpoint(2, {"own": spread(torch.ones(20_000), line(), Replicate())}).wait()

    run_ranks(2, job)


EXPERTS = torch.arange(4.0).view(4, 1, 1).repeat(1, 64, 80)


def experts():
    """On a slice of a mesh, and on meshes that leave the first ranks out."""
    size = dist.get_world_size()
    return {
        "sliced": spread(EXPERTS, grid()["inner"], Shard(0)),
        "last two": spread(EXPERTS, DeviceMesh("cpu", [size - 2, size - 1]), Shard(0)),
        "last one": spread(EXPERTS, DeviceMesh("cpu", [size - 1]), Shard(0)),
        "router": spread(EXPERTS[:, 0], DeviceMesh("cpu", [size - 2, size - 1]), Replicate()),
    }


EXPERTS_WHOLE = {"sliced": EXPERTS, "last two": EXPERTS, "last one": EXPERTS, "router": EXPERTS[:, 0]}


def test_experts_on_sub_meshes_come_back_with_every_id_in_its_place(folder):
    def job(rank):
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, state := experts(), MEMORY).wait()
            assert_refills(checkpointer, state, "memory")
            everywhere = {key: spread(whole, line(), Shard(0)) for key, whole in EXPERTS_WHOLE.items()}
            assert_refills(checkpointer, everywhere, "memory")

    run_ranks(4, job)
    run_ranks(2, refill, folder, experts)
    assert_whole(folder, EXPERTS_WHOLE)


def test_sub_meshes_that_held_different_values_have_none_for_other_ranks(folder):
    run_ranks(4, lambda rank: save(folder, {"w": spread(EXPERTS + rank // 2, grid()["inner"], Shard(0))}))
    with pytest.raises(CheckpointError, match="w differed between the ranks"):
        flashckpt.load(folder)


@pytest.mark.filterwarnings("ignore:.*ShardedTensor")
def test_sharded_tensors_and_dtensors_restore_into_each_other(folder):
    def chunked(whole, dim):
        placements = [f"rank:{rank}/cpu" for rank in range(3)]
        return _shard._shard_tensor(whole, _shard.sharding_spec.ChunkShardingSpec(dim, placements))

    def job(rank):
        whole = counting((2, 7)).float()
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, {"a": chunked(whole, 0), "b": spread(whole, line(), Shard(0))})
            state = {"a": spread(-whole, line(), Shard(1)), "b": chunked(-whole, 1)}
            checkpointer.restore(state)
        assert_same(state["a"].to_local(), whole.chunk(3, 1)[rank])
        assert_same(state["b"].local_tensor(), whole.chunk(3, 1)[rank])

    run_ranks(3, job)
    assert_whole(folder, dict.fromkeys("ab", counting((2, 7)).float()))


def test_values_that_differ_by_rank_go_back_to_their_ranks_beside_shards(folder):
    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.BatchNorm1d(8), mesh=line())
        model(torch.randn(4, 8)).sum().backward()
        return {"model": model, "large": torch.randn(50_000), "rng": RngState()}

    def job(rank):
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, saved := build(rank))
            draw = torch.rand(3)
            checkpointer.restore(state := build(10))
        own = [[each["model"].running_mean, each["large"]] for each in (state, saved)]
        assert_same([*own[0], torch.rand(3)], [*own[1], draw])
        return own[0]

    first, second = run_ranks(2, job)
    assert not any(map(torch.equal, first, second))


def test_a_rank_reads_only_the_blocks_that_it_needs(folder):
    whole, block = counting((3 << 10, 1 << 10)), 1 << 20

    def restore(rank):
        sizes, read = [], RankPart.read

        def counted(part, offset, buffers, checksums):
            sizes.extend(map(len, buffers))
            read(part, offset, buffers, checksums)

        RankPart.read = counted
        refill(rank, folder, lambda: {"w": spread(whole, line(), Shard(0))})
        assert whole.nbytes / 3 <= sum(sizes) <= whole.nbytes / 3 + 2 * block

    run_ranks(2, lambda rank: save(folder, {"w": spread(whole, line(), Shard(0))}))
    run_ranks(3, restore)


def test_a_killed_job_is_resharded_from_its_nodes_memory(folder):
    def make(*placements):
        return {"w": spread(counting((200, 100)), mesh(2, 2), *placements)}

    def first(rank):
        Checkpointer(folder, rescue=False).save_checkpoint(1, make(Replicate(), Shard(0)), MEMORY).wait()
        die()

    def second(rank):
        with Checkpointer(folder, rescue=False) as checkpointer:
            for placements in itertools.product([Shard(0), Shard(1), Replicate()], repeat=2):
                assert_refills(checkpointer, make(*placements), "memory")

    assert run_ranks(4, first) == [KILLED] * 4
    run_ranks(4, second)


def test_shards_in_another_nodes_memory_are_resharded_too(folder, nodes):
    def first(rank):
        state = {"w": spread(counting((6, 4)), line(), Shard(0))}
        checkpointer = Checkpointer(folder)
        checkpointer.save_checkpoint(1, state, MEMORY).wait()
        state = blank({"w": spread(counting((6, 4)), line(), Shard(1))})
        assert checkpointer.restore(state).step == 1
        assert_same(state["w"].to_local(), counting((6, 4)).chunk(2, 1)[rank])
        checkpointer.close()

    run_ranks(nodes(2), first)
