"""Notices that the save which a job resumes by itself was made by another experiment."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_64

from flashckpt.integrations.user_errors import warn
from flashckpt.state.tensors import is_dense, why_unsupported
from flashckpt_proto.errors import some_of

FROZEN = "the frozen weights"
_SAMPLED_WEIGHTS, _SAMPLED_ELEMENTS = 16, 256


def encode(settings: Mapping[str, Any]) -> str:
    """Returns the settings that are plain enough to be the same at each start of one experiment, as JSON."""
    plain = {
        name: sorted(value, key=str) if isinstance(value, set) else value for name, value in settings.items()
    }
    return json.dumps({name: value for name, value in plain.items() if _is_plain(value)})


def sample_frozen(module: torch.nn.Module) -> str | None:
    """Returns a hash of a few frozen weights, which tells one base model from another of the same name."""
    frozen = [each for each in module.parameters() if not each.requires_grad]
    readable = [each for each in frozen if is_dense(each) and each.ndim > 1 and not why_unsupported(each)]
    digest = xxh3_64()
    for weight in readable[:: len(readable) // _SAMPLED_WEIGHTS + 1]:
        digest.update(repr(weight.detach()[:1].flatten()[:_SAMPLED_ELEMENTS].tolist()).encode())
    return digest.hexdigest() if readable else None


def differences(saved: str | None, live: str) -> list[str]:
    """Words each setting that both have, and that differs."""
    then, now = json.loads(saved or "{}"), json.loads(live)
    changed = [name for name in now if name in then and json.dumps(then[name]) != json.dumps(now[name])]
    return [
        f"{name} differ" if name == FROZEN else f"{name} was {then[name]!r} and is now {now[name]!r}"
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
            f"may be another experiment's: {some_of(changed, '; ')}. Its weights, optimizer and schedule "
            "are now in force"
        )
    if is_finished:
        findings.append("is the end of its run, so nothing is left to train")
    if findings:
        said = ". It ".join(findings)
        warn(f"This job has resumed step {step} of {directory}, which {said}. To start afresh, {afresh}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
