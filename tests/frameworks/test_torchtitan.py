"""torchtitan's own Trainer with our checkpoint manager, against its own."""

import os
import pickle

import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt import CheckpointWarning, UnsupportedValueError

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:.*gets rank 0's. flashckpt_rng")]
WHOLE = {"last_save_model_only": False}


def trainer_for(folder, steps, kind="ours", tp=1, lora=False, **options):
    """Its batches have four rows in all, on any number of ranks."""
    import torchtitan_llama
    from torchtitan.components import checkpointer as stock

    config = torchtitan_llama.small_llama(folder, steps)
    if lora:
        from torchtitan.components.lora import LoRAConverter
        from torchtitan.models.llama3 import model_registry

        converter = LoRAConverter.Config(rank=8, alpha=16.0, target_modules=["wqkv", "wo"])
        config.model_spec = model_registry("debugmodel", converters=[converter])
        config.model_spec.model.layers = config.model_spec.model.layers[:2]
    config.parallelism.tensor_parallel_degree = tp
    config.training.local_batch_size = 4 * tp // dist.get_world_size()
    manager = {"ours": torchtitan_llama, "stock": stock}[kind].CheckpointManager
    config.checkpoint = manager.Config(**{"enable": True, "interval": 2, **options})
    return config.build()


def same_rows_on_any_ranks(trainer, real):
    def batches(loader):
        for inputs, labels in real(loader):
            rows = torch.randint(2048, (4, 33), generator=torch.Generator().manual_seed(trainer.step))
            rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
            positions = torch.arange(32).expand_as(labels)
            yield {**inputs, "input": rows[:, :-1], "positions": positions}, rows[:, 1:]

    return batches


def train(_, folder, steps, options, fixed_rows=False):
    """Returns the loss of each step."""
    import torchtitan.trainer

    trainer, losses = trainer_for(folder, steps, **options), {}
    if fixed_rows:
        trainer.batch_generator = same_rows_on_any_ranks(trainer, trainer.batch_generator)
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.update({step: loss})
    torchtitan.trainer.time.sleep = lambda seconds, real=torchtitan.trainer.time.sleep: real(
        min(seconds, 0.05)
    )
    trainer.train()
    trainer.close()
    return losses


def tensors_of(folder):
    found = flashckpt.load(folder)
    found |= found.pop("optimizer", {})
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    "options", [{}, {"tp": 2}, {"overlap": True}, {"lora": True}], ids=["FSDP", "TP", "overlap", "LoRA"]
)
def test_either_manager_resumes_the_others_folder_bit_for_bit(ranks, tmp_path, options):
    ours = {**WHOLE, **options}
    stock = {key: value for key, value in ours.items() if key != "overlap"} | {"kind": "stock"}
    unbroken = ranks(2, train, tmp_path / "unbroken", 8, stock)[0]
    losses = {}
    for steps, manager in ((2, stock), (4, ours), (6, stock), (8, ours)):
        losses |= (its := ranks(2, train, tmp_path / "mixed", steps, manager)[0])
        assert list(its) == [steps - 1, steps]
    assert losses == unbroken
    ours, stock = (tensors_of(tmp_path / name / "checkpoint/step-4") for name in ("mixed", "unbroken"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_the_model_and_the_optimizer_go_from_two_ranks_to_one(ranks, folder):
    def load_and_save(_):
        trainer = trainer_for(folder, 9, load_step=2, exclude_from_loading=["dataloader"])
        assert trainer.checkpointer.load(2) and trainer.step == 2
        trainer.checkpointer.save(8)
        trainer.close()

    unbroken = ranks(2, train, folder, 5, WHOLE, True)[0]
    ranks(1, load_and_save)
    saved, restored = (tensors_of(folder / f"checkpoint/step-{step}") for step in (2, 8))
    assert "layers.0.attention.qkv_linear.wq.weight" in saved
    torch.testing.assert_close(restored, saved, rtol=0, atol=0)
    resumed = ranks(1, train, folder, 5, WHOLE, True)[0]
    assert resumed == pytest.approx({step: unbroken[step] for step in (3, 4, 5)}, rel=1e-5)


def test_going_back_in_a_stock_run_keeps_its_later_folders(ranks, folder):
    def go_back(rank):
        with pytest.warns(CheckpointWarning, match="step-4, step-6 moved"):
            return train(rank, folder, 4, {**WHOLE, "load_step": 2})

    unbroken = ranks(2, train, folder, 6, {**WHOLE, "kind": "stock"})[0]
    assert ranks(2, go_back)[0] == {3: unbroken[3], 4: unbroken[4]}
    assert sorted(os.listdir(folder / "checkpoint/replaced")) == ["step-4", "step-6"]
    assert ranks(2, train, folder, 5, WHOLE)[0] == {5: unbroken[5]}


def test_a_loader_gets_its_own_position_from_any_rank(ranks, folder):
    def job(rank):
        from flashckpt.integrations.torchtitan_loader import CheckedLoader

        class Loader(dict):
            def state_dict(self):
                return dict(self)

            def load_state_dict(self, state):
                self.update(state)

        with flashckpt.Checkpointer(folder) as ckpt:
            saved = Loader({f"dp_rank_{rank}": pickle.dumps(rank), "world_size": 2})
            ckpt.save_checkpoint(1, {"loader": CheckedLoader(saved, False)}).wait()
            fresh = Loader({f"dp_rank_{1 - rank}": pickle.dumps(None), "world_size": 2})
            ckpt.restore({"loader": CheckedLoader(fresh, False)})
            with pytest.raises(flashckpt.MismatchError, match="exclude_from_loading"):
                ckpt.restore({"loader": CheckedLoader(Loader(fresh, world_size=4), False)})
        popped = Loader()
        CheckedLoader(popped, False).load_state_dict(
            {"dp_rank_0": bytearray(b"cos\ngetpid\n(tR0" + pickle.dumps(5))}
        )
        assert popped == {"dp_rank_0": pickle.dumps(5)}
        return pickle.loads(fresh[f"dp_rank_{1 - rank}"])

    assert ranks(2, job) == [1, 0]


def test_the_stock_options_are_honoured(ranks, tmp_path):
    def extend(rank):
        with pytest.warns(CheckpointWarning, match="Step 7 .* has only the model.* from step 6"):
            return list(train(rank, first, 8, {"load_only": True}))

    def warm_start(_):
        trainer = trainer_for(tmp_path / "second", 9, initial_load_path=str(first / "checkpoint/step-7"))
        assert trainer.checkpointer.load() and trainer.step == 0
        norm = trainer.model_parts[0].norm.weight.full_tensor()
        trainer.close()
        return norm.detach()

    first = tmp_path / "first"
    ranks(2, train, first, 7, {"keep_latest_k": 2, "export_dtype": "bfloat16"})
    assert ranks(2, extend)[0] == [7, 8]
    assert sorted(os.listdir(first / "checkpoint")) == ["_flashckpt", "step-6", "step-7"]
    last = flashckpt.load(first / "checkpoint/step-7")
    assert {value.dtype for value in last.values()} == {torch.bfloat16}
    assert torch.equal(ranks(2, warm_start)[0], last["norm.weight"].float())


def test_a_save_gathers_nothing_and_a_loaders_pickle_runs_no_code(ranks, folder):
    def job(_):
        trainer = trainer_for(folder, 9)
        trainer.train_step(trainer.batch_generator(trainer.dataloader))
        group = trainer.model_parts[0].norm.weight.device_mesh.get_group()
        trainer.model_parts[0].layers["0"].unshard()
        before = group._get_sequence_number_for_group()
        trainer.checkpointer.save(1)
        assert group._get_sequence_number_for_group() == before
        assert trainer.checkpointer.load()
        with pytest.raises(UnsupportedValueError, match=r"getpid.*allow_pickle"):
            trainer.checkpointer.states["dataloader"].load_state_dict({"dp_rank_0": pickle.dumps(os.getpid)})
        trainer.close()

    ranks(2, job)
