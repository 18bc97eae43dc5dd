"""Takes all ranks through one restore: choose, plan, read, apply. They agree after each step."""

import json
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from flashckpt import gc_pause
from flashckpt.restore.find.checkpoint_reader import CheckpointReader, NeedEveryone
from flashckpt.restore.find.choice import Choice
from flashckpt.restore.find.parts import PLACES, Parts
from flashckpt.restore.foreign.adapter import ForeignCheckpointReader
from flashckpt.restore.foreign.contents import Reader
from flashckpt.restore.match import key_mapping
from flashckpt.restore.match.plan import Plan
from flashckpt.restore.read.reading import read_all
from flashckpt.session import catalog
from flashckpt.session.catalog import Candidate
from flashckpt.session.group import Group
from flashckpt.state.flat import FLATTENED
from flashckpt.state.state_dicts import StateDictCache
from flashckpt_proto.errors import (
    CheckpointWarning,
    DamagedError,
    MismatchError,
    UnavailableError,
    some_of,
)
from flashckpt_proto.formats.tree import KeyPath, OtherKey, dotted
from flashckpt_proto.storage import Folder

if TYPE_CHECKING:
    from flashckpt.restore.find.pinned_saves import PinnedSaves

_WRAPPER = re.compile(r"(^|\.)(module|_orig_mod)\.")


@dataclass(frozen=True)
class Restored:
    """What a restore found. `source` is the slowest place that this rank read from."""

    step: int
    source: str
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    folder: str = field(default="", compare=False)  # below the run's; a MEMORY save's may not exist yet


@dataclass(frozen=True)
class Request:
    state: Any = None
    template: bool = True  # False: no state is given, and the saved tree is the result
    step: int | None = None
    strict: bool = True
    allow_pickle: bool = False
    union: bool = False
    folder: str | None = None  # only the save of this folder, below the run's
    extend: Callable[[Plan], None] = lambda _: None  # asks for more than the state does


@dataclass(frozen=True)
class Outcome:
    restored: Restored
    candidate: Candidate
    plan: Plan


@dataclass
class Restorer:
    """`rank` and `world_size` say whose values to read; `group` is who must agree."""

    request: Request
    run: Folder
    group: Group
    rank: int
    world_size: int
    threads: int
    memory: "PinnedSaves | None" = None  # without it, only the disk is read
    stored: Callable[[Folder], list[Candidate]] = catalog.on_disk

    def __post_init__(self) -> None:
        folder = self.request.folder
        self._call = f"restore(step={self.request.step}{f', folder={folder!r}' if folder else ''})"
        self._live: StateDictCache | None = None
        self._choice = Choice(self.request.step, self.request.folder)
        self._spoiled: set[str] | None = None  # after a failed read, the only keys known to be untouched

    @gc_pause.paused()
    def restore(self) -> Outcome | None:
        deadline, flushed = time.monotonic() + self.group.timeout, False
        candidates = self._list(first=True)
        while attempt := self._choice.next(candidates):
            candidate, use_memory = attempt
            try:
                return self._attempt(candidate, use_memory)
            except UnavailableError as error:
                if self.memory and not flushed:  # its other parts may be in other nodes' memory
                    flushed = True
                    self.group.agree(self._call, self.memory.flush)
                    candidates = self._list()
                    continue
                lack = re.sub(r"^On rank \d+: ", "", str(error))
                self._choice.pass_over(
                    candidate, use_memory, f"step {candidate.step} is complete, but {lack}"
                )
            except DamagedError as error:
                candidates = self._list()
                pruned = not use_memory and not any(
                    c[:2] == candidate[:2] and c.folder is not None for c in candidates
                )
                late = self.group.agree(self._call, lambda: time.monotonic() > deadline, any)
                if not pruned or late:
                    step = "" if candidate.foreign else f"step {candidate.step}: "  # its name may tell none
                    self._choice.pass_over(candidate, use_memory, f"{step}{error}")
        self._choice.give_up(self.run, candidates, spoiled=self._spoiled is not None)
        return None

    def _list(self, *, first: bool = False) -> list[Candidate]:
        def report() -> list[catalog.SlotReport]:
            if first and self.request.template:
                with torch.no_grad():
                    self._live = StateDictCache(self.request.state)
            return self.memory.report() if self.memory else []

        def merge(reports: list[Any]) -> list[Candidate]:
            held = catalog.in_memory(reports, self.run)
            if folder := self.request.folder:
                held = [candidate for candidate in held if candidate.home == folder]
                return catalog.combine(held, catalog.on_disk(self.run, folder))[:1]
            return catalog.combine(held, self.stored(self.run))

        return [Candidate.from_json(fields) for fields in self.group.agree(self._call, report, merge)]

    def _attempt(self, candidate: Candidate, use_memory: bool) -> Outcome:
        plans: list[Plan] = []

        def make_plan() -> dict[str, list[Any]]:
            held = self.memory.openers(candidate.id) if self.memory and use_memory else {}
            parts = Parts(candidate, self.run, held)
            plans.append(plan := self._plan_foreign(candidate) if candidate.foreign else self._plan(parts))
            if self._spoiled is not None and not self._spoiled.issuperset(plan.missing):
                raise DamagedError("it lacks keys that a damaged save has partly overwritten")
            return {"missing": plan.missing, "unclaimed": plan.unclaimed(self.rank, self.world_size)}

        found = self.group.agree(self._call, make_plan, _union)
        (plan,) = plans
        unexpected = self._unexpected(plan, found["unclaimed"])
        if self.request.strict and (found["missing"] or unexpected):
            if self._spoiled is not None:
                raise DamagedError(f"it and the state differ in {some_of(found['missing'] + unexpected)}")
            raise _mismatch(candidate.step, found["missing"], unexpected, plan.ignored)
        self._spoiled = set(plan.missing)
        self.group.agree(self._call, lambda: read_all(plan.targets.reads, self.threads))
        with torch.no_grad():
            self.group.agree(self._call, plan.apply)
        self._warn(candidate, plan)
        places = plan.saved.places | {read.piece.part.place for read in plan.targets.reads}
        source = max(places, key=PLACES.index)
        return Outcome(
            Restored(candidate.step, source, plan.missing, unexpected, candidate.home), candidate, plan
        )

    @torch.inference_mode(False)  # or the optimizer could not step the state that is made here
    @torch.no_grad()
    def _plan(self, parts: Parts) -> Plan:
        def over(everyone: bool) -> Plan:
            saved = CheckpointReader(
                parts, self.rank, self.world_size, everyone=everyone, allow_pickle=self.request.allow_pickle
            )
            if (saved.holdings[0].schema.root.notes or {}).get(FLATTENED):
                key_mapping.conform(saved, self._live, flattened=True)
            return self._match(saved)

        try:
            return over(self.request.union)
        except NeedEveryone:
            return over(True)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _plan_foreign(self, candidate: Candidate) -> Plan:
        reader = Reader(self.rank, self.world_size, self.request.allow_pickle)
        saved = ForeignCheckpointReader(candidate, self.run, reader, self._live)
        plan = self._match(saved)
        saved.finish(plan)
        return plan

    def _match(self, saved: CheckpointReader) -> Plan:
        plan = Plan(saved, self._live, union=self.request.union)
        self.request.extend(plan)
        plan.targets.check()
        return plan

    def _unexpected(self, plan: Plan, unclaimed: list[Any]) -> list[str]:
        """What no rank asks for. A pipeline stage leaves to the others what is theirs."""
        if not unclaimed:
            return []
        paths: list[KeyPath] = [
            tuple(OtherKey(*k) if isinstance(k, list) else k for k in path) for path in unclaimed
        ]
        claimed = self.group.agree(
            self._call,
            lambda: [n for n, path in enumerate(paths) if plan.claims(path)],
            lambda lists: [*set().union(*lists)],
        )
        taken = set(claimed)
        return [dotted(path) for n, path in enumerate(paths) if n not in taken]

    def _warn(self, candidate: Candidate, plan: Plan) -> None:
        if reasons := self._choice.reasons():
            warnings.warn(
                f"Restored step {candidate.step} after passing over {reasons}.", CheckpointWarning, 6
            )
        if candidate.was_committed and candidate.folder is None and self.request.step is None:
            warnings.warn(
                f"{self.run.path(candidate.home)} is gone, and step {candidate.step} came from memory. To go "
                "back, pass step=; to start afresh, delete the run's whole folder.",
                CheckpointWarning,
                6,
            )
        if plan.replaced:
            warnings.warn(
                f"The modules or optimizers inside {some_of(plan.replaced)} were replaced by unpickled "
                "copies, and the script's own were not filled. Put them in the state themselves.",
                CheckpointWarning,
                6,
            )
        if plan.bare_optimizers and plan.targets.any_sharded:
            warnings.warn(
                f"{some_of(plan.bare_optimizers)} is a fresh optimizer's state_dict(), so its state comes as "
                "whole tensors, which do not fit sharded parameters. Put the optimizer itself in the state.",
                CheckpointWarning,
                6,
            )
        if differing := list(dict.fromkeys(plan.saved.differing)):
            warnings.warn(
                f"These differed between the {candidate.world_size} ranks that saved them, and rank "
                f"{self.rank} gets rank {plan.saved.own_part.index.seal.rank}'s: {some_of(differing)}.",
                CheckpointWarning,
                6,
            )


def _union(reports: list[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    merged = {key: dict.fromkeys(json.dumps(item) for r in reports for item in r[key]) for key in reports[0]}
    return {key: list(map(json.loads, items)) for key, items in merged.items()}


def _mismatch(step: int, missing: list[str], unexpected: list[str], ignored: set[KeyPath]) -> MismatchError:
    problems = [f"lacks {some_of(missing)}"] * bool(missing)
    problems += [f"has {some_of(unexpected)}, which the state lacks"] * bool(unexpected)
    hint = ""
    if missing and unexpected and all(_WRAPPER.search(key) for key in unexpected):
        hint = " Only a live module loses a wrapper's prefix, so save the module and not its state_dict()."
    elif missing and ignored:
        hint = f" Its other top-level keys are {some_of(sorted(map(dotted, ignored)))}."
    return MismatchError(
        f"Step {step} {' and '.join(problems)}.{hint} Nothing was changed. "
        "To restore the rest, pass strict=False."
    )
