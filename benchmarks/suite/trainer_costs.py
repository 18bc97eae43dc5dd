"""Compares the stalls and the checkpoints' sizes of flashckpt's Trainer and the stock one, on distilgpt2.

A stall is the time from `on_step_end` to the next `on_step_begin` at a step that saves to disk, less that at
the other steps. The step after a save is drawn out by a sleep, so that the disk keeps up.
"""

import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from suite.processes import run_in_child

MODEL = "distilbert/distilgpt2"
SHARE_OF_STALL, OMIT_TO_STOCK, BASES, CHECKPOINTS = 0.2, 1.4, 1.1, 6
_WARM_UP = 2  # saves, which fill both slots
_FULL_PAUSE, _LORA_PAUSE = 5.0, 1.0


class Case(NamedTuple):
    lora: bool
    options: dict[str, Any] | None  # the Checkpointer's, or None for the stock Trainer


FULL = {
    "stock": Case(False, None),
    "flashckpt": Case(False, {}),
    "flashckpt, overlap": Case(False, {"overlap": True}),
}
LORA = {
    "stock": Case(True, None),
    "keep": Case(True, {"frozen": "keep"}),
    "keep, overlap": Case(True, {"frozen": "keep", "overlap": True}),
    "omit": Case(True, {"frozen": "omit"}),
    "omit, overlap": Case(True, {"frozen": "omit", "overlap": True}),
}


def _trainer(folder: Path, case: Case, small: bool, **arguments: Any) -> Any:
    import transformers

    from flashckpt.integrations.transformers import Trainer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if small:
        model, tokenizer = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=24, n_layer=2)), None
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    if case.lora:
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora)
    ours = partial(Trainer, memory_every=10**9, checkpointer_options=case.options)
    trainer = (transformers.Trainer if case.options is None else ours)(
        model,
        transformers.TrainingArguments(
            str(folder), per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True, **arguments
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(50_000, (1000, 32))],
        processing_class=tokenizer,
        data_collator=transformers.default_data_collator,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _stall(folder: Path, case: Case, rounds: int, small: bool) -> float:
    import transformers

    began, ended = {}, {}  # by the number of steps done
    pause = 0.1 if small else _LORA_PAUSE if case.lora else _FULL_PAUSE

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            ended[state.global_step] = time.perf_counter()

        def on_step_begin(self, args, state, control, **_):
            began[state.global_step] = time.perf_counter()
            if state.global_step % 2 == 0:
                time.sleep(pause)

    steps = 2 * (_WARM_UP + rounds) + 1
    trainer = _trainer(folder, case, small, max_steps=steps, save_steps=2, save_total_limit=2)
    trainer.add_callback(Clock)
    trainer.train()
    gaps = [began[step] - ended[step] for step in range(2 * _WARM_UP + 1, steps)]
    return median(gaps[1::2]) - median(gaps[::2])


def report_stalls(root: Path, rounds: int, small: bool) -> Iterator[str]:
    print(f"{'Stall of a save to disk':36}{'ms':>9}{'of stock':>13}", flush=True)
    for method, cases in (("all weights", FULL), ("LoRA", LORA)):
        stalls = {}
        for name, case in cases.items():
            folder = root / f"{method}, {name}"
            stalls[name] = stall = run_in_child(partial(_stall, folder, case, rounds, small))
            print(f"{folder.name:36}{stall * 1e3:9.1f}{stall / stalls['stock']:13.2f}", flush=True)
            shutil.rmtree(folder)
            os.sync()
        if cases is FULL and stalls["flashckpt"] > SHARE_OF_STALL * stalls["stock"]:
            yield f"a save of all weights stalls for at most {SHARE_OF_STALL} of the stock Trainer's time"


def _make_checkpoints(folder: Path, case: Case, small: bool) -> int:
    """Returns the bytes of the frozen base."""
    trainer = _trainer(folder, case, small, max_steps=CHECKPOINTS, save_steps=1)
    trainer.train()
    return sum(weight.nbytes for weight in trainer.model.parameters() if not weight.requires_grad)


def _bytes_in(folder: Path) -> int:
    """Returns the size of the files below a folder. A file with several names counts once."""
    found = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({each.st_ino: each.st_size for each in found}.values())


def report_sizes(root: Path, rounds: int, small: bool) -> Iterator[str]:
    one, whole = {}, {}
    for name in ("stock", "keep", "omit"):
        base = run_in_child(partial(_make_checkpoints, root / name, LORA[name], small))
        one[name], whole[name] = _bytes_in(root / name / f"checkpoint-{CHECKPOINTS}"), _bytes_in(root / name)
    title = f"LoRA on a base of {base / 1e6:.0f} MB"
    print(f"{title:36}{'one, MB':>9}{'of stock':>13}{f'{CHECKPOINTS} of them, MB':>16}")
    for name in one:
        print(f"{name:36}{one[name] / 1e6:9.1f}{one[name] / one['stock']:13.2f}{whole[name] / 1e6:16.1f}")
    if one["omit"] > OMIT_TO_STOCK * one["stock"]:
        yield f'a checkpoint with "omit" has at most {OMIT_TO_STOCK} times the bytes of a stock one'
    if whole["keep"] > whole["omit"] + BASES * base:
        yield f'the checkpoints with "keep" take at most {BASES} bases more than those with "omit"'
