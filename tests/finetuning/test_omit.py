"""With `frozen="omit"` a save has only the fingerprints of frozen weights."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointWarning, MismatchError, UsageError
from flashckpt.state import weight_hashes
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.weight_hashes import MODULUS, Shard, fingerprints
from harness import run_ranks
from harness.states import assert_same, with_frozen_base


def saved(folder, model):
    with Checkpointer(folder, frozen="omit") as ckpt:
        ckpt.save_checkpoint(1, {"model": model})
    return model


def stored_keys(folder, step):
    with pytest.warns(CheckpointWarning, match="left out"):
        return set(flashckpt.load(folder, step=step)["model"])


def test_neither_the_slots_nor_the_disk_have_the_frozen_weights(folder, node):
    model, fresh = with_frozen_base(), with_frozen_base(head_seed=1)
    with Checkpointer(folder, frozen="omit") as ckpt:
        for step in (1, 2):
            ckpt.save_checkpoint(step, {"model": model}, MEMORY)
        assert ckpt.restore({"model": fresh}).source == "memory"
        assert sum(file.stat().st_size for file in node.segments()) < model[0].weight.nbytes / 2
    assert_same(fresh.state_dict(), model.state_dict())
    assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) < 20_000
    assert stored_keys(folder, 2) == {"1.weight", "1.bias"}


def test_a_base_that_differs_in_one_bit_is_refused_before_anything_changes(folder):
    model, other = saved(folder, with_frozen_base()), with_frozen_base(head_seed=1)
    other[0].weight.data.view(torch.int32)[300, 7] ^= 1
    head = other[1].weight.data.clone()
    with pytest.raises(
        MismatchError, match=r"other frozen weights.*: model\.0\.weight\. Nothing was changed"
    ):
        flashckpt.load(folder, {"model": other})
    assert_same(other[1].weight.data, head)
    with pytest.warns(CheckpointWarning, match="trained on other frozen weights"):
        flashckpt.load(folder, {"model": other}, strict=False)
    assert_same(other[1].state_dict(), model[1].state_dict())


def test_a_base_of_another_dtype_can_only_be_skipped(folder):
    saved(folder, with_frozen_base())
    state = {"model": with_frozen_base().bfloat16()}
    with pytest.raises(MismatchError, match="can only be skipped"):
        flashckpt.load(folder, state, cast=True)
    assert flashckpt.load(folder, state, cast=True, skip="model.0").skipped


@pytest.mark.parametrize("changes_before", [1, 2])
def test_a_weight_that_changes_is_saved_from_then_on_and_after_a_restart(folder, changes_before):
    model = with_frozen_base()
    with Checkpointer(folder, frozen="omit") as ckpt:
        assert ckpt.restore({"model": model}) is None
        for step in (1, 2, 3):
            model[0].weight.data[5, 5] += step == changes_before
            ckpt.save_checkpoint(step, {"model": model})
    assert ["0.weight" in stored_keys(folder, step) for step in (1, 2, 3)] == [
        changes_before == 1,
        True,
        True,
    ]
    with Checkpointer(folder, frozen="omit") as ckpt:  # it first sees the changed weight
        ckpt.restore({"model": model})
        ckpt.save_checkpoint(4, {"model": model})
    flashckpt.load(folder, {"model": (fresh := with_frozen_base())})
    assert_same(fresh.state_dict(), model.state_dict())


def test_what_a_restarted_script_would_not_have_is_saved(folder):
    """A layer that was trained and then frozen, a teacher that is made later, and a weight that is tied."""
    model = with_frozen_base()
    state = {"model": model, "tied": model[0].weight.data}
    with Checkpointer(folder, frozen="omit") as ckpt:
        ckpt.save_checkpoint(1, state)
        model[1].requires_grad_(False)
        model.append(torch.nn.Linear(4, 4).requires_grad_(False))
        ckpt.save_checkpoint(2, state)
    assert stored_keys(folder, 2) == set(model.state_dict()) - {"0.bias"}


def test_frozen_weights_that_the_first_restore_did_not_see_are_saved(folder):
    class Average:
        def __init__(self):
            self.model = with_frozen_base()

        def state_dict(self):
            return {"model": self.model}

        def load_state_dict(self, state):
            pass

    state, fresh = ({"model": with_frozen_base(), "ema": Average()} for _ in range(2))
    with Checkpointer(folder, frozen="omit") as ckpt:
        ckpt.restore(state)
        state["ema"].model[0].weight.data += 1
        ckpt.save_checkpoint(1, state)
    flashckpt.load(folder, fresh)
    assert_same(fresh["ema"].model.state_dict(), state["ema"].model.state_dict())


def test_a_change_after_a_first_save_with_no_restore_is_told(folder):
    with Checkpointer(folder, frozen="omit") as ckpt:
        ckpt.save_checkpoint(1, model := with_frozen_base())
        model[0].weight.data += 1
        with pytest.warns(CheckpointWarning, match="first save has left it out"):
            ckpt.save_checkpoint(2, model)


def test_weights_that_are_tied_here_and_were_not_are_noticed(folder):
    first, second = (with_frozen_base(number)[0] for number in (0, 1))
    saved(folder, torch.nn.Sequential(first, second))
    second.weight = first.weight
    with pytest.raises(MismatchError, match=r"model\.1\.weight"):
        flashckpt.load(folder, {"model": torch.nn.Sequential(first, second)})


def test_a_module_with_a_load_hook_resumes(folder):
    model, fresh = saved(folder, with_frozen_base()), with_frozen_base(head_seed=1)
    fresh.register_load_state_dict_pre_hook(lambda *_: None)
    flashckpt.load(folder, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_shards_are_checked_in_any_layout_even_if_only_one_has_changed(folder):
    def save(rank):
        model = fully_shard(with_frozen_base())
        with Checkpointer(folder, frozen="omit") as ckpt:
            ckpt.prepare({"model": model})
            model[0].weight.to_local().data[0, 0] += rank
            ckpt.save_checkpoint(1, {"model": model})

    def restore(rank):
        model, other = fully_shard(with_frozen_base(head_seed=1)), fully_shard(with_frozen_base())
        other[0].weight.to_local().data[0, 0] += rank == 1
        with Checkpointer(folder) as ckpt:
            with pytest.raises(MismatchError, match=r"model\.0\.weight\."):
                ckpt.restore({"model": other})
            ckpt.restore({"model": model})
        with pytest.warns(CheckpointWarning, match="cannot be checked"):
            flashckpt.load(folder, {"model": model})
        dist.barrier()
        return {key: value.full_tensor() for key, value in model.state_dict().items()}

    run_ranks(2, save)
    expected, plain = with_frozen_base(), with_frozen_base(head_seed=1)
    expected[0].weight.data[300, 0] += 1
    flashckpt.load(folder, {"model": plain})
    assert_same(plain.state_dict(), expected.state_dict())
    assert_same(run_ranks(3, restore)[0], dict(expected.state_dict()))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128])
@pytest.mark.parametrize("shape", [(), (70,), (9, 1, 14)])
def test_a_fingerprint_is_the_documented_sum_however_the_tensor_is_cut_or_strided(monkeypatch, dtype, shape):
    monkeypatch.setattr(weight_hashes, "_CHUNK_ON_CPU", 8)
    tensor, whole = (torch.randn(shape) * 9).to(dtype), Box.whole(shape)
    words = tensor.reshape(-1).view({1: torch.int8, 2: torch.int16}.get(dtype.itemsize, torch.int32)).tolist()
    expected = sum(word * pow(0x9E3779B97F4A7C15, at, MODULUS) for at, word in enumerate(words)) % MODULUS
    boxes = [whole.narrow(-1, 0, 5), whole.narrow(-1, 5, shape[-1] - 5)] if shape else [whole]
    backwards = tuple(reversed(range(len(shape))))
    strided = tensor.permute(backwards).contiguous().permute(backwards)
    assert sum(fingerprints(Shard(box.of(strided), box, shape) for box in boxes)) % MODULUS == expected


@pytest.mark.gpu
def test_a_base_on_a_gpu_is_checked_against_one_on_the_cpu(folder):
    model, fresh = saved(folder, with_frozen_base().cuda()), with_frozen_base(head_seed=1)
    flashckpt.load(folder, {"model": fresh})
    assert_same(fresh.state_dict(), model.cpu().state_dict())
    with pytest.raises(MismatchError, match="other frozen weights"):
        flashckpt.load(folder, {"model": with_frozen_base(1).cuda()})


def test_another_word_is_refused(folder):
    with pytest.raises(UsageError, match='frozen must be "keep" or "omit", not True'):
        Checkpointer(folder, frozen=True)
