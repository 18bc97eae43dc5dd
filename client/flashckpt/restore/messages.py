"""Words the warnings of a restore, and its error for keys that do not match."""

import re
from collections.abc import Iterator

from flashckpt.restore.match.plan import Plan
from flashckpt.session.restorable import Candidate
from flashckpt_proto.errors import MismatchError, UnsupportedValueError, some_of
from flashckpt_proto.formats.tree import KeyPath, dotted

_WRAPPER_PREFIX = re.compile(r"(^|\.)(module|_orig_mod)\.")


def plan_warnings(plan: Plan, candidate: Candidate, rank: int) -> Iterator[str]:
    """Yields a message for each way in which the restored state may not be what the user expects."""
    if plan.replaced:
        yield (
            f"The modules or optimizers inside {some_of(plan.replaced)} were replaced by unpickled "
            "copies, and the script's own were not filled. Put them in the state themselves."
        )
    if plan.bare_optimizers and plan.targets.any_sharded:
        yield (
            f"{some_of(plan.bare_optimizers)} is a fresh optimizer's state_dict(), so its state comes as "
            "whole tensors, which do not fit sharded parameters. Put the optimizer itself in the state."
        )
    if plan.kept:
        yield f"The checkpoint lacks these, so they keep the values that they had: {some_of(plan.kept)}."
    if plan.omitted:
        yield f'These were saved with frozen="omit", and so are left out: {some_of(plan.omitted)}.'
    if plan.unsharded:
        yield (
            f"{some_of(plan.unsharded)} came back as whole tensors, because the state has no DTensor whose "
            "mesh they could be on. Put the sharded model in the state."
        )
    if unknown := [*plan.saved.classes.unknown, *plan.new_values.wrapper_classes.unknown]:
        yield f"The program has not defined {some_of(unknown)}, so those values came back as plain data."
    yield from plan.warnings
    if differing := list(dict.fromkeys(plan.saved.differing)):
        yield (
            f"These differed between the {candidate.world_size} ranks that saved them, and rank "
            f"{rank} gets rank {plan.saved.own_part.index.seal.rank}'s: {some_of(differing)}."
        )


def unknown_classes(names: list[str]) -> UnsupportedValueError:
    """Returns the error for a state that would get plain data in place of what was saved."""
    return UnsupportedValueError(
        f"The checkpoint holds values of {some_of(names)}, which the program has not defined. Import that "
        "before the restore, or leave those values out of the state. Nothing was changed."
    )


def another_base(step: int, keys: list[str], *, has_read: bool) -> MismatchError:
    """Returns the error for frozen weights that differ from the omitted ones."""
    outcome = "A newer, damaged save has overwritten part of the state" if has_read else "Nothing was changed"
    return MismatchError(
        f'Step {step} was saved with frozen="omit", on other frozen weights than the state has: '
        f"{some_of(keys)}. {outcome}. Load the base model that it was trained on before the restore, and "
        "give frozen parts that are random a fixed seed. A restore with strict=False puts it onto this one."
    )


def key_mismatch(
    step: int, missing: list[str], unexpected: list[str], ignored: set[KeyPath]
) -> MismatchError:
    """Returns the error of a strict restore whose save and state have different keys.

    `missing` are only in the state, and `unexpected` only in the save. `ignored` are the save's top-level
    keys that the state lacks: those are no error, but may be what the user meant.
    """
    problems = []
    if missing:
        problems.append(f"lacks {some_of(missing)}")
    if unexpected:
        problems.append(f"has {some_of(unexpected)}, which the state lacks")
    hint = ""
    if missing and unexpected and all(_WRAPPER_PREFIX.search(key) for key in unexpected):
        hint = " Only a live module loses a wrapper's prefix, so save the module and not its state_dict()."
    elif missing and ignored:
        hint = f" Its other top-level keys are {some_of(sorted(map(dotted, ignored)))}."
    elif unexpected and not missing:
        hint = " A dict or a list that grows must be empty when fresh, or be in an object with `state_dict`."
    return MismatchError(
        f"Step {step} {' and '.join(problems)}.{hint} Nothing was changed. "
        "To restore the rest, pass strict=False."
    )
