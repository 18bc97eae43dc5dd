"""Chooses what goes into the adapter folder of a PEFT run, which `PeftModel.from_pretrained` reads."""

import json
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from flashckpt.export.destination import ADAPTER_WEIGHTS
from flashckpt.export.selection import Chosen
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import notes_at
from flashckpt.state import peft
from flashckpt_proto.catalog.attached_files import TRAINER_STATE, is_allowed
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import attachments
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import dotted

_CONFIG = "adapter_config.json"
_TRAINING_FILES = (TRAINER_STATE, "training_args.bin")
_LORA_KEY = re.compile(r"(^|\.)lora_(embedding_)?[AB]\.[^.]+(\.weight)?$")
_OTHER_WAYS = (
    "Export to a .safetensors or .pt file for all its tensors, or call the model's `save_pretrained`."
)


class AdapterFolder(NamedTuple):
    """The files by their paths: their contents, or the tensors by their names."""

    files: dict[str, bytes]
    weights: dict[str, dict[str, Chosen]]


def adapter_folder(
    saved: CheckpointReader, chosen: list[Chosen], leaves: list[Chosen]
) -> AdapterFolder | None:
    """Returns the folder if the chosen part is a PEFT model, or is a whole state with one.

    Raises if it has adapters of which no folder can be made, since `from_pretrained` would give a random
    model.
    """
    if (found := _as_attached(saved, leaves)) is not None:
        return found
    models = [part for part in chosen if not part.name and peft.CONFIGS in notes_at(part.subtrees)]
    if not chosen[0].path:
        parts = (Chosen("", subtrees, (key,)) for key, subtrees in saved.children(saved.root).items())
        models += [part for part in parts if peft.CONFIGS in notes_at(part.subtrees)]
    if len(models) == 1:
        return _from_configs(models[0], leaves)
    if key := next((leaf.name for leaf in leaves if _LORA_KEY.search(leaf.name)), None):
        raise UsageError(
            f"The save has LoRA weights, such as {key}, so `from_pretrained` could not load it as a model. "
            f"For an adapter folder, --key must name one PeftModel. {_OTHER_WAYS}"
        )
    return None


def _as_attached(saved: CheckpointReader, leaves: list[Chosen]) -> AdapterFolder | None:
    """A Trainer's save says itself what PEFT would write."""
    schema, part = saved.rank_groups[0].schema, saved.own_part
    if not any(
        name.startswith(attachments.WEIGHTS) and name.endswith(ADAPTER_WEIGHTS) for name in schema.attachments
    ):
        return None
    by_key, folder = {dotted(leaf.path): leaf for leaf in leaves}, AdapterFolder({}, {})
    for name in schema.attachments:
        if (path := attachments.file_name(name)) and is_allowed(path) and path not in _TRAINING_FILES:
            contents = part.attachment(schema.attachment(name))
            if name.startswith(attachments.FILE):
                folder.files[path] = contents
                continue
            with parsing(name):
                keys = dict(json.loads(contents))
            if not by_key.keys() >= set(keys.values()):  # the export is of another part of the save
                return None
            folder.weights[path] = {name: by_key[key] for name, key in keys.items()}
    return folder


def _from_configs(model: Chosen, leaves: list[Chosen]) -> AdapterFolder:
    depth, folder = len(model.path), AdapterFolder({}, {})
    tensors = {
        dotted(leaf.path[depth:]): leaf
        for leaf in leaves
        if leaf.path[:depth] == model.path and leaf.is_tensor
    }
    with parsing(dotted(model.path)):
        texts = notes_at(model.subtrees)[peft.CONFIGS]
        configs = {adapter: dict(json.loads(text)) for adapter, text in texts.items()}
    for adapter, config in configs.items():
        below = "" if adapter == "default" else adapter
        if (
            config.get("peft_type") != "LORA"
            or config.get("trainable_token_indices")
            or not is_allowed(adapter)
        ):
            raise UsageError(
                f"Only PEFT can write the adapter {adapter!r}, as it has in a Trainer's checkpoint. "
                f"{_OTHER_WAYS}"
            )
        folder.files[posixpath.join(below, _CONFIG)] = texts[adapter].encode()
        names = _lora_names(tensors, adapter, config.get("bias"))
        folder.weights[posixpath.join(below, ADAPTER_WEIGHTS)] = {
            name: tensors[key] for name, key in names.items()
        }
    return folder


def _lora_names(keys: Iterable[str], adapter: str, bias: str | None) -> dict[str, str]:
    """Returns the key of each tensor of one LoRA adapter, by its name in the adapter's file."""
    own = re.compile(rf"(.*?)(\.lora_\w+|\.modules_to_save)\.{re.escape(adapter)}(\..*)?")
    found, layers = {}, set()
    for key in keys:
        if match := own.fullmatch(key):
            layer, kind, rest = match.groups("")
            layers.add(f"{layer}.base_layer.bias")
            kind = "" if kind == ".modules_to_save" else kind
            found[layer + kind + ("" if kind == ".lora_magnitude_vector" else rest)] = key
    biases = (
        key for key in keys if key.endswith(".bias") and not re.search(r"\.(lora_\w+|modules_to_save)\.", key)
    )
    return found | {key: key for key in biases if bias == "all" or (bias == "lora_only" and key in layers)}
