"""Notices that the save which a job resumes by itself was made by another experiment."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from flashckpt.integrations.user_errors import warn
from flashckpt.state import peft
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.tensors import why_unsupported
from flashckpt.state.weight_hashes import Shard, fingerprints
from flashckpt_proto.errors import some_of

FROZEN = "the frozen weights"
_OTHER_BASE = f"{FROZEN} differ, so an adapter that this job writes fits the saved base and not the script's"


def encode(settings: Mapping[str, Any]) -> str:
    """Returns the settings that are plain enough to be the same at each start of one experiment, as JSON."""
    plain = {
        name: sorted(value, key=str) if isinstance(value, set) else value for name, value in settings.items()
    }
    return json.dumps({name: value for name, value in plain.items() if _is_plain(value)})


def hash_frozen(module: torch.nn.Module) -> str | None:
    """Returns a hash of the frozen weights that this rank has whole, which tells one base from another."""
    named = ((name, weight) for name, weight in module.named_parameters() if not weight.requires_grad)
    frozen = (weight for name, weight in named if not peft.is_replaced_module(name))
    plain = [weight.data for weight in frozen if not why_unsupported(weight) and weight.numel()]
    shards = (Shard(weight, Box.whole(weight.shape), tuple(weight.shape)) for weight in plain)
    return xxh3_64_hexdigest(repr(fingerprints(shards)).encode()) if plain else None


def carried_on(saved: str | None, live: str) -> str:
    """Returns the settings for later saves. The run's first stay, so that each restart with others warns."""
    return json.dumps({**json.loads(live), **json.loads(saved or "{}")})


def differences(saved: str | None, live: str) -> list[str]:
    """Words each setting that both have, and that differs."""
    then, now = json.loads(saved or "{}"), json.loads(live)
    changed = [name for name in now if name in then and json.dumps(then[name]) != json.dumps(now[name])]
    return [
        _OTHER_BASE if name == FROZEN else f"{name} was {then[name]!r} and is now {now[name]!r}"
        for name in changed
        if name != FROZEN or (then[name] and now[name])
    ]


def warn_if_surprising(
    directory: str, step: int, changed: list[str], *, is_finished: bool, afresh: str
) -> None:
    """Warns of a resume that a new experiment would not want. `afresh` says how to avoid it."""
    findings = []
    if changed:
        findings.append(
            f"may be another experiment's: {some_of(changed, '; ')}. It has replaced the weights, and the "
            "optimizer's state and settings. All else is as this script says"
        )
    if is_finished:
        findings.append("is the end of its run, so nothing is left to train")
    if findings:
        said = ". That step ".join(findings)
        warn(f"This job has resumed step {step} of {directory}, which {said}. To start afresh, {afresh}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
