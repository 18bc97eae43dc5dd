"""Keeps DeepSpeed from compiling C++ as it starts on the CPU, and lets it train in fp16 there."""

import importlib
import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    importlib.import_module("deepspeed.accelerator").get_accelerator().is_fp16_supported = lambda: True
