"""Fine-tunes distilgpt2 with LoRA or QLoRA under the Hugging Face Trainer.

    flashckpt run --max-restarts 3 examples/lora_trainer.py runs/lora [--qlora] [--frozen omit]

Kill the worker: it goes on from the last step. Each `checkpoint-N` opens with `PeftModel.from_pretrained`.
The frozen base reaches the disk once, and with `--frozen omit` never. It needs `transformers` and `peft`, and
`bitsandbytes` for --qlora. It learns from the reference manual that Python carries.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from flashckpt.integrations.transformers import Trainer  # was: from transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--qlora", action="store_true", help="hold the base in 4 bits")
parser.add_argument("--frozen", choices=["keep", "omit"], default="keep")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-steps", type=int, default=25)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
training = transformers.TrainingArguments(
    args.folder,
    max_steps=args.steps,
    save_steps=args.save_steps,
    logging_steps=1,
    learning_rate=5e-4,
    per_device_train_batch_size=2,
    ddp_find_unused_parameters=False,
    use_cpu=not on_gpu,
    disable_tqdm=True,
)

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer("\n".join(topics.values()), verbose=False, return_tensors="pt").input_ids[0]
passages = [{"input_ids": passage, "labels": passage} for passage in tokens.unfold(0, 64, 64)]
passages = passages[:-8]  # evaluator.py tests on the last ones

if args.qlora:
    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=in_4_bits, device_map={"": training.device}
    )
    base = prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
else:
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model)
transformers.set_seed(0)  # for the adapter's first weights
lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, target_modules="all-linear")

trainer = Trainer(
    get_peft_model(base, lora),
    training,
    train_dataset=passages,
    processing_class=tokenizer,
    data_collator=transformers.default_data_collator,
    memory_every=1,
    checkpointer_options={"frozen": args.frozen},
)
trainer.train()  # resumes, if the folder has a save
trainer.accelerator.end_training()
