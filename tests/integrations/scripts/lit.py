"""Training scripts as Lightning's users write them."""

import os

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import flashckpt
from flashckpt.integrations.lightning import FlashCheckpoint
from harness.states import assert_same
from integrations.scripts.common import (
    BATCH,
    EPOCHS,
    STEPS_PER_EPOCH,
    WIDTH,
    Diary,
    Samples,
    dataset,
    loss_of,
    network,
    ranks,
)


class CpuFSDP(FSDPStrategy):
    """Lightning allows FSDP only on GPUs, but FSDP itself also runs on a CPU that it is told of."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Model(pl.LightningModule):
    def __init__(self, diary=None, activation=torch.tanh):
        super().__init__()
        self.save_hyperparameters(ignore="diary", logger=False)  # not plain data
        self.net, self.diary, self.seen = network(), diary, 0

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])
            assert isinstance(self.net[0].weight, DTensor)

    def on_train_start(self):
        if self.diary:
            self.diary.start(getattr(self.trainer.checkpoint_callback, "resumed", None))
        if isinstance(self.trainer.strategy, FSDPStrategy):
            assert sum(parameter.numel() for parameter in self.parameters()) < 2 * WIDTH * WIDTH

    def training_step(self, batch, number):
        loss = loss_of(self.net, batch)
        self.seen += 1
        if self.diary:
            counts = f"{batch['id'].tolist()} {self.current_epoch} {number} {self.seen}"
            self.diary.note(self.global_step + 1, counts, loss.detach())
        return loss

    def validation_step(self, batch):
        self.log("held_out", loss_of(self.net, batch), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["hyper_parameters"]["activation"] is torch.tanh
        self.seen = checkpoint["seen"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters())
        each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        schedulers = [
            {"scheduler": each_step, "interval": "step"},
            {"scheduler": plateau, "monitor": "held_out"},
        ]
        return [optimizer], schedulers


def make(callbacks, strategy="auto", **settings):
    special = {"fsdp": CpuFSDP, "parallel": lambda: ModelParallelStrategy(ranks(), 1)}
    return pl.Trainer(
        accelerator="cpu",
        strategy=special[strategy]() if strategy in special else strategy,
        plugins=[TorchElasticEnvironment()] if ranks() > 1 else None,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": EPOCHS, "devices": ranks(), **settings},
    )


def loaders(data="noisy", accumulate=1, **loading):
    batches, kind = STEPS_PER_EPOCH * accumulate, StatefulDataLoader if "stateful" in data else DataLoader
    samples = dataset(data, batches)
    training = kind(samples, BATCH, shuffle="stream" not in data, **loading)
    return training, DataLoader(Samples(1), BATCH, **loading)


def train(folder, diary, *, flash=True, stop=None, loading=(), disk_every=100, **settings):
    callbacks = [FlashCheckpoint(folder, memory_every=1, disk_every=disk_every)] if flash else []
    data = loaders(accumulate=settings.get("accumulate_grad_batches", 1), **dict(loading))
    make(callbacks, **settings).fit(Model(Diary(diary, stop)), *data)


def fitted(folder, *callbacks, ckpt_path=None, data="noisy", **settings):
    model, flash = Model(), [FlashCheckpoint(folder)] if folder else []
    (trainer := make([*flash, *callbacks], **settings)).fit(
        model, *loaders(data), ckpt_path=ckpt_path, weights_only=False
    )
    return trainer, dict(model.state_dict())


def extending(folder):
    _, expected = fitted(None, max_steps=12)
    for steps in (7, 10, 12):
        fitted(folder, max_steps=steps)
    with pytest.warns(flashckpt.CheckpointWarning, match="nothing is left to train"):
        trainer, weights = fitted(folder, max_steps=12)
    assert_same(weights, expected)
    return trainer.checkpoint_callback.resumed.step, trainer.global_step


class Failing(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 12:
            raise ZeroDivisionError


def beside_other_callbacks(folder):
    def others(where):
        return WeightAveraging(), ModelCheckpoint(f"{folder}-{where}", monitor="held_out", mode="max")

    _, expected = fitted(None, *others("stock"))
    with pytest.raises(ZeroDivisionError):
        fitted(folder, *others("files"), Failing())
    trainer, weights = fitted(folder, *others("files"))
    assert_same(weights, expected)
    flash, files = trainer.checkpoint_callbacks
    assert (flash.resumed.step, flash.resumed.source) == (10, "memory")
    assert torch.load(files.best_model_path, weights_only=False)["global_step"] == 5


def replaced_best(folder):
    """The job ends after `ModelCheckpoint` has replaced its file, and before the next flash save."""

    class Plain(Model):
        def __init__(self, rate=0.1):
            super().__init__()
            self.hparams.clear()
            self.hparams["rate"] = rate

        def on_load_checkpoint(self, checkpoint):
            pass

    def fit(model, *callbacks):
        files = ModelCheckpoint(f"{folder}-files", monitor="step", mode="max", every_n_train_steps=2)
        make([FlashCheckpoint(folder, memory_every=3), files, *callbacks], max_steps=9).fit(model, *loaders())

    class Stopping(pl.Callback):
        def __init__(self, step):
            self.step = step

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == self.step:
                raise ZeroDivisionError(trainer.checkpoint_callbacks[1].best_model_path)

    with pytest.raises(ZeroDivisionError, match="step=4") as before:
        fit(Plain(), Stopping(4))
    other = pytest.warns(flashckpt.CheckpointWarning, match="rate was 0.1 and is now 0.2.*another folder")
    with other, pytest.raises(ZeroDivisionError) as after:
        fit(Plain(0.2), Stopping(3))
    assert str(after.value) == str(before.value) and os.path.exists(str(after.value))


def finished_epochs(folder):
    fitted(folder, max_epochs=1)
    with pytest.warns(flashckpt.CheckpointWarning, match="nothing is left to train"):
        fitted(folder, max_epochs=1)
    assert fitted(folder, max_epochs=2)[0].global_step == 10


def switching(folder):
    trainer, _ = fitted(None, max_epochs=1)
    trainer.save_checkpoint(file := f"{folder}.ckpt")
    trainer, _ = fitted(folder, ckpt_path=file, max_epochs=2)
    assert (trainer.checkpoint_callback.resumed, trainer.lightning_module.seen) == (None, 10)
    with pytest.warns(flashckpt.CheckpointWarning, match="not from ckpt_path"):
        trainer, _ = fitted(folder, ckpt_path=file)
    assert trainer.checkpoint_callback.resumed.step == 10


def own_processes(folder):
    """Lightning starts the ranks, and hands the weights back."""
    settings = {"strategy": "ddp_fork", "devices": 2, "data": "shuffled"}  # a fork seeds `random` anew
    _, expected = fitted(None, **settings)
    fitted(folder, max_steps=3, **settings)
    assert_same(fitted(folder, **settings)[1], expected)


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.net[0])


def refusals(folder):
    with pytest.raises(flashckpt.CheckpointError, match="no option 'save_top_k'"):
        FlashCheckpoint(folder, save_top_k=1)
    with pytest.raises(flashckpt.CheckpointError, match="only one"):
        fitted(folder, FlashCheckpoint(f"{folder}-other"))
    with pytest.raises(flashckpt.CheckpointError, match="finetuning"):
        fitted(folder, Finetuning())
    fitted(folder, fast_dev_run=True)
