"""Tells the agent how to make of a save the folder that `save_pretrained` would have written.

The library itself is asked: it saves the model once with a tiny, numbered stand-in for each weight. That
shows which weights it writes and under what names, and gives the configs. If a stand-in comes back changed,
the library computes something, and the agent cannot do that.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import transformers

from flashckpt.adapters.live_state import LiveState
from flashckpt.export.safetensors import batches
from flashckpt.state import peft
from flashckpt.state.sharding.dtensors import is_dtensor
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.state.tensors import is_dense
from flashckpt.state.values import dtype_name
from flashckpt_proto.formats import attachments
from flashckpt_proto.formats.safetensors import DTYPES, INDEX_SUFFIX, SUFFIX, Entry

MODEL_KEY = "model"  # in the saved state
_WEIGHTS = f"model{SUFFIX}"
_SHARD_BYTES = 50 * 10**9  # as in `save_pretrained`
_STAND_IN_SHAPE, _SPACING = (2, 3, 4), 100  # any transposition or split shows in it
_COMPRESSION = 6


class PretrainedFiles(NamedTuple):
    """The attachments for one model, with the weights last."""

    attachments: dict[str, bytes]
    keys: list[str]  # of the saved weights that they need
    is_adapter: bool


def describe(wrapped: Any, model: Any) -> PretrainedFiles | None:
    """Returns the files of `model`, or None if only its own `save_pretrained` can write them.

    `wrapped` is the same model as the state holds it. Nothing here communicates.
    """
    entries = LiveState(wrapped).adapters[id(wrapped)].contents
    if not (isinstance(model, transformers.PreTrainedModel) or peft.is_model(model)):
        return _from_maps({}, {_WEIGHTS: {key: key for key in entries}}, entries)
    if not _has_stock_saving(model):
        return None
    # Without the original format, experts stay fused as the model holds them. `from_pretrained` reads both.
    for options in ({}, {"save_original_format": False}):
        with tempfile.TemporaryDirectory() as scratch, suppress(Exception):  # the real save will say why
            stand_ins = _stand_ins(entries)
            with _as_if_alone(model):
                model.save_pretrained(scratch, state_dict=dict(stand_ins), **options)
            maps = {
                str(file.relative_to(scratch)): _keys_in(file, stand_ins)
                for file in sorted(Path(scratch).rglob(f"*{SUFFIX}"), reverse=True)
            }
            return _from_maps(files_in(scratch), maps, entries)
    return None


def files_in(folder: str) -> dict[str, bytes]:
    """Returns an attachment for each file below a folder, but for weights."""
    files = (file for file in sorted(Path(folder).rglob("*")) if file.is_file() and file.suffix != SUFFIX)
    return {
        f"{attachments.FILE}{file.relative_to(folder)}": attachments.pack(file.read_bytes(), _COMPRESSION)
        for file in files
    }


def configuration_of(model: Any) -> str:
    """Returns text that changes if the model's files would. It is read at every save."""
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    return repr([getattr(model, "peft_config", None), *(getattr(each, "__dict__", None) for each in configs)])


def _has_stock_saving(model: Any) -> bool:
    """Returns False if `save_pretrained` is the user's, or reads the model beyond the state dict."""
    is_peft = peft.is_model(model)
    stock: Any = peft.MODEL.if_imported()[0] if is_peft else transformers.PreTrainedModel
    if getattr(model.save_pretrained, "__func__", None) is not stock.save_pretrained:
        return False
    if configs := getattr(model, "peft_config", None):
        is_tensor_parallel = (getattr(model, "tp_size", None) or 1) > 1
        if is_tensor_parallel or any(config.is_prompt_learning for config in configs.values()):
            return False
    return is_peft or getattr(model, "hf_quantizer", None) is None


@contextmanager
def _as_if_alone(model: Any) -> Iterator[None]:
    """Keeps `save_pretrained` from gathering the real weights of a sharded model, and from drawing a bar."""
    fields, logging = getattr(getattr(model, "config", None), "__dict__", {}), transformers.utils.logging
    hidden = {name: fields.pop(name) for name in ["distributed_config"] if name in fields}
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        fields.update(hidden)
        if had_bars:
            logging.enable_progress_bar()


def _stand_ins(entries: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns a small tensor for each entry, whose values tell its position. Tied entries share one."""
    first_keys: dict[Any, str] = {}
    found: dict[str, torch.Tensor] = {}
    for number, (key, value) in enumerate(entries.items()):
        memory = (value.data_ptr(), value.shape) if is_dense(value) and value.numel() else id(value)
        shape = _STAND_IN_SHAPE[: len(_shape_of(value))]
        new = torch.arange(torch.Size(shape).numel(), device="cpu").view(shape) + number * _SPACING
        found[key] = found.get(first_keys.setdefault(memory, key), new)
    return found


def _keys_in(file: Path, stand_ins: dict[str, torch.Tensor]) -> dict[str, str]:
    """Returns the model's key for each name in a file. Raises ValueError if one is no unchanged stand-in."""
    keys, found = list(stand_ins), {}
    with safetensors.safe_open(file, "pt") as opened:
        for name in opened.keys():  # noqa: SIM118
            tensor = opened.get_tensor(name)
            found[name] = key = keys[int(tensor.flatten()[0]) // _SPACING]
            if tensor.dtype != torch.int64 or not torch.equal(tensor, stand_ins[key]):
                raise ValueError(f"{name} is computed")
    return found


def _from_maps(
    files: dict[str, bytes], maps: dict[str, dict[str, str]], entries: Mapping[str, Any]
) -> PretrainedFiles | None:
    """Adds the safetensors files to the others. Each has a map from its names to the model's keys."""
    keys = [key for names in maps.values() for key in names.values()]
    if not keys or not all(_has_plain_bytes(entries[key]) for key in keys):
        return None
    for path, names in maps.items():
        tensors = [
            Entry(name, dtype_name(entries[key].dtype), _shape_of(entries[key]))
            for name, key in names.items()
        ]
        shards = list(batches(tensors, _SHARD_BYTES)) if path == _WEIGHTS else [tensors]
        places: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = path if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}{SUFFIX}"
            saved_keys = {entry.name: f"{MODEL_KEY}.{names[entry.name]}" for entry in shard}
            files[attachments.WEIGHTS + file] = attachments.pack_json(saved_keys)
            places |= dict.fromkeys(saved_keys, file)
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(entry.nbytes for entry in tensors)}, "weight_map": places}
            files[f"{attachments.FILE}model{INDEX_SUFFIX}"] = attachments.pack(json.dumps(index).encode())
    return PretrainedFiles(files, [f"{MODEL_KEY}.{key}" for key in keys], _WEIGHTS not in maps)


def _has_plain_bytes(value: Any) -> bool:
    is_plain = isinstance(value, Sharded) or is_dense(
        value.to_local().detach() if is_dtensor(value) else value
    )
    return is_plain and dtype_name(value.dtype) in DTYPES


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.spec.shape if isinstance(value, Sharded) else getattr(value, "shape", ()))
