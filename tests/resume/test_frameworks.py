"""The framework layers resume a model whose `state_dict` leaves its frozen weights out."""

import pytest
import torch

from harness import run_ranks
from harness.ranks import FRAMEWORKS_SERVER
from resume.test_modules import HeadOnly


def fit_with_lightning(folder, steps):
    import lightning

    from flashckpt.integrations.lightning import FlashCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner, self.strict_loading = HeadOnly(), False

        def state_dict(self):
            return {f"inner.{key}": value for key, value in self.inner.state_dict().items()}

        def training_step(self, batch):
            return self.inner(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.inner[2].parameters())

    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=steps, callbacks=[FlashCheckpoint(folder)], **options)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(4, 6)))
    return module.inner[2].weight.tolist()


def fit_with_the_trainer(folder, steps):
    from transformers import TrainingArguments

    from flashckpt.integrations.transformers import Trainer

    class Model(HeadOnly):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().mean()}

    arguments = TrainingArguments(folder, max_steps=steps, lr_scheduler_type="constant", use_cpu=True)
    Trainer(model := Model(), arguments, train_dataset=[{"inputs": torch.ones(6)}] * 32).train()
    return model[2].weight.tolist()


@pytest.mark.parametrize("fit", [fit_with_lightning, fit_with_the_trainer])
def test_the_head_goes_on_as_in_an_unbroken_run(folder, fit):
    def job(_):
        ends = []
        for name, seed, steps in (("unbroken", 0, 4), ("broken", 0, 2), ("broken", 1, 4)):
            torch.manual_seed(seed)
            ends.append(fit(str(folder / name), steps))
        assert ends[0] == ends[2] != ends[1]

    run_ranks(1, job, group=False, server=FRAMEWORKS_SERVER)
