"""Trains torchtitan's Llama 3 debug model on made-up text, with flashckpt's checkpoint manager.

flashckpt run --nproc-per-node 2 --max-restarts 1 examples/torchtitan_llama.py /tmp/llama --crash-at 6
"""

import json
import random
from pathlib import Path

import cpu_shims.torchtitan  # noqa: F401
import crash_option
import tokenizers
import torch
import torch.distributed as dist
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from flashckpt.integrations.torchtitan import CheckpointManager


def write_corpus(folder):
    """Makes a tokenizer and a data set, since torchtitan's wheel has none."""
    words, choices = ["<s>", "</s>", *(f"word{number}" for number in range(2046))], random.Random(0)
    (folder / "c4").mkdir(parents=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(2048))), words[2]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    texts = (" ".join(choices.choices(words[2:200], k=50)) for _ in range(500))
    (folder / "c4/data.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def small_llama(folder, steps):
    """Returns the config of a job with torchtitan's own checkpoints, which are off."""
    if dist.get_rank() == 0 and not Path(folder, "corpus").exists():
        write_corpus(Path(folder, "corpus"))
    dist.barrier()
    config = llama3_debugmodel()
    config.dump_folder, config.hf_assets_path = str(folder), f"{folder}/corpus"
    config.dataloader.dataset_path = f"{folder}/corpus/c4"
    config.model_spec.model.layers = config.model_spec.model.layers[:2]
    config.loss, config.activation_checkpoint, config.debug.seed = config.loss.loss_fn, None, 0
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer torch than 2.13
    config.lr_scheduler.total_steps = 20
    training = config.training
    training.steps, training.seq_len, training.local_batch_size = steps, 32, 2
    training.mixed_precision_param, training.disable_cuda_graphs = "float32", True
    return config


def main():
    arguments = crash_option.parser(__doc__).parse_args()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    config = small_llama(arguments.folder, arguments.steps)
    config.checkpoint = CheckpointManager.Config(
        enable=True, interval=arguments.disk_every, last_save_model_only=False
    )
    trainer = config.build()

    def log(step, loss, *_, **__):
        if (resumed := trainer.checkpointer.resumed) and resumed.step == step - 1:
            crash_option.say(f"resumed step {resumed.step} from {resumed.source}")
        crash_option.say(f"step {step} loss {loss!r}")

    def train_step(batches, real=trainer.train_step):
        crash_option.crash_if_asked(arguments, trainer.step)
        real(batches)

    trainer.train_step, trainer.metrics_processor.log = train_step, log
    try:
        trainer.train()
    finally:
        trainer.close()


if __name__ == "__main__":
    main()
