"""Takes all ranks through one restore: list, plan, read and apply.

The ranks agree after each of those steps. So if one rank finds damage, all fall back to the same older save.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from flashckpt import gc_pause, user_warnings
from flashckpt.adapters.live_state import LiveState
from flashckpt.restore import messages
from flashckpt.restore.find.checkpoint_reader import CheckpointReader, NeedAllRanks
from flashckpt.restore.find.fallback import FallbackOrder, SaveCopy
from flashckpt.restore.find.parts import OpenPart, PartOpener, slowest_tier
from flashckpt.restore.find.save_list import SaveList, list_saves
from flashckpt.restore.foreign.contents import ReadOptions
from flashckpt.restore.foreign.reader import ForeignCheckpointReader
from flashckpt.restore.match import base_checks, key_mapping, renaming
from flashckpt.restore.match.plan import Plan
from flashckpt.restore.read.reading import read_all
from flashckpt.restore.records import LatestSave, Outcome, Request, Restored
from flashckpt.session import foreign, restorable
from flashckpt.session.group import Group
from flashckpt.session.restorable import Candidate
from flashckpt.state.flat import FLATTENED
from flashckpt_proto.catalog import LostSave
from flashckpt_proto.errors import DamagedError, MismatchError, UnavailableError, some_of
from flashckpt_proto.formats.tree import KeyPath, OtherKey, dotted
from flashckpt_proto.helper_threads import within
from flashckpt_proto.saves import NO_SAVE
from flashckpt_proto.storage import Folder

if TYPE_CHECKING:
    from flashckpt.restore.find.pinned_saves import PinnedSaves

Result = TypeVar("Result")


@dataclass
class Restorer:
    """Serves one call of `restore` or `latest`, on one rank.

    `rank` and `world_size` say whose values to read, and `group` who must agree. They differ in
    `flashckpt.load`, where each rank reads its own values and agrees with nobody.
    """

    request: Request
    run: Folder
    group: Group
    rank: int
    world_size: int
    threads: int
    memory: "PinnedSaves | None" = None  # without it, only the disk is read
    fixed_saves: list[Candidate] | None = None  # in place of a run's, for one folder or file
    check_finite: bool = True

    def __post_init__(self) -> None:
        folder = f", folder={self.request.folder!r}" if self.request.folder else ""
        self._call = f"restore(step={self.request.step}{folder})"  # the ranks check that all are in this call
        self.newest_listed = NO_SAVE
        self.listed: list[Candidate] = []
        self._live: LiveState | None = None
        self._lost: list[LostSave] = []
        self._unpinned: Mapping[int, OpenPart] = {}
        self._fallback = FallbackOrder(self.request.step, self.request.folder, self.check_finite)
        # Once a read has begun, only the keys that its save lacked still have their values from before.
        self._untouched_keys: set[str] | None = None

    @gc_pause.paused()
    def restore(self) -> Outcome | None:
        """Restores the newest save that can be read. Returns None if the run has none. Collective."""
        outcome = self._try_newest_first(self._restore_from)
        if outcome:
            outcome.restored.passed_over.update(self._fallback.steps_passed_over(outcome.candidate))
            for message in self._warnings(outcome):
                user_warnings.warn(message)
        return outcome

    @gc_pause.paused()
    def latest(self) -> LatestSave | None:
        """Returns the save that `restore` would pick, or None if the run has none. Collective.

        It opens and verifies what a restore opens before it plans: the indexes and the plain values. It reads
        no tensor, so it cannot see damage inside one.
        """
        self._call = "latest()"
        latest = self._try_newest_first(self._inspect)
        if latest and (reasons := self._fallback.reasons()):
            message = f"A restore would pick step {latest.step} after passing over {some_of(reasons, '; ')}."
            user_warnings.warn(message)
        return latest

    @gc_pause.paused()
    def restore_copy(self, copy: SaveCopy, in_memory: Mapping[int, OpenPart]) -> Restored:
        """Restores a copy that the caller has found itself, or raises. Collective."""
        self._unpinned = in_memory
        outcome = self._restore_from(copy)
        for message in messages.plan_warnings(outcome.plan, copy.candidate, self.rank):
            user_warnings.warn(message)
        return outcome.restored

    @property
    def has_read(self) -> bool:
        """Whether a read into the state has begun."""
        return self._untouched_keys is not None

    def find(self) -> Candidate | None:
        """Returns the save that the request names, without opening it. Collective."""
        return self._try_newest_first(lambda copy: copy.candidate)

    def _try_newest_first(self, use: Callable[[SaveCopy], Result]) -> Result | None:
        """Calls `use` on one save after another, until it finds one that is within reach and undamaged."""
        deadline, flushed = time.monotonic() + self.group.timeout, False
        candidates = self._list_saves(only_newest=self.request.step is None)
        while copy := self._fallback.next(candidates):
            step = copy.candidate.step
            try:
                result = use(copy)
                self._fallback.note_outranked(copy.candidate, self._lost, resumes=self.memory is not None)
                return result
            except UnavailableError as error:
                if self.memory and not flushed:  # its other parts may be in other nodes' memory
                    flushed = True
                    self.group.agree(self._call, self.memory.flush)
                    candidates = self._list_saves(only_newest=self.request.step is None)
                else:
                    reason = re.sub(r"^On rank \d+: ", "", str(error))
                    self._fallback.pass_over(copy, f"step {step}, because {reason}")
                    candidates = self._list_saves()
            except DamagedError as error:
                # A save that was pruned while it was read is no damage: the run has a newer one by now.
                candidates = self._list_saves()
                pruned = not copy.from_memory and not _is_on_disk(copy.candidate, candidates)
                late = self.group.agree(self._call, lambda: time.monotonic() > deadline, any)
                if not pruned or late:
                    # The name of another tool's checkpoint may tell no step.
                    reason = str(error) if copy.candidate.foreign else f"step {step}: {error}"
                    self._fallback.pass_over(copy, reason)
        self._fallback.raise_unless_fresh(self.run, candidates, overwritten=self.has_read)
        if self.memory and self._lost:
            lost = some_of([save.reason for save in self._lost], "; ")
            user_warnings.warn(f"This is a fresh start, after passing over {lost}.")
        return None

    def _list_saves(self, *, only_newest: bool = False) -> list[Candidate]:
        """Returns the saves in the job's memory and on disk, newest first and the same on all ranks.

        With `only_newest`, the list is reliable only down to its first sound save on disk.
        """

        def report() -> list[restorable.SlotReport]:
            return self.memory.report() if self.memory else []

        def merge(reports: list[Any]) -> SaveList:
            asked = self.run, reports, self.request.folder, self.fixed_saves
            return self._in_time(partial(list_saves, *asked, only_newest=only_newest))

        candidates, lost, self.newest_listed = SaveList.from_json(self.group.agree(self._call, report, merge))
        if only_newest:
            self._lost = lost
        self.listed = candidates
        return candidates

    def _in_time(self, work: Callable[[], Result]) -> Result:
        return within(self.group.timeout, self.run.location, work)

    def _inspect(self, copy: SaveCopy) -> LatestSave:
        """Opens one save on all ranks, and reads nothing into any state."""
        opened: list[CheckpointReader] = []

        def open_save() -> None:
            if copy.candidate.foreign:
                opened.append(self._open_foreign(copy.candidate))
            else:
                opened.append(self._open(self._parts(copy), all_ranks=False))

        self.group.agree(self._call, open_save)
        tiers = {part.tier for rank_group in opened[0].rank_groups for part in rank_group.parts}
        return LatestSave(copy.candidate.step, slowest_tier(tiers), copy.candidate.home)

    def _restore_from(self, copy: SaveCopy) -> Outcome:
        """Plan, read and apply one save on all ranks. Nothing is changed until every rank's plan fits."""
        candidate = copy.candidate
        # An owner gets a key that only the save has once it is clear that no other pipeline stage wants it.
        plan, of_all_ranks, unexpected = self._plan_together(copy, None if self.group.size == 1 else set())
        above = {key[:end] for key in unexpected for end, char in enumerate(f"{key}.") if char == "."}
        if offered := above.intersection(of_all_ranks["held_back"]):
            plan, of_all_ranks, unexpected = self._plan_together(copy, offered)
        missing = of_all_ranks["missing"]

        def apply() -> dict[str, list[Any]]:
            plan.apply()
            return {"unexpected": plan.unexpected}

        if idle := [each for each in self.request.warm_start.skip if each not in of_all_ranks["patterns"]]:
            raise MismatchError(
                f"skip has {some_of(list(map(repr, idle)))}, which matches no key of the state. Nothing "
                "was changed."
            )
        if self.request.strict and (missing or unexpected):
            if self.has_read:  # a MismatchError would promise that nothing was changed
                raise DamagedError(f"it and the state differ in {some_of(missing + unexpected)}")
            raise messages.key_mismatch(candidate.step, missing, unexpected, plan.ignored)

        if of_all_ranks["omits"]:
            self._check_base(plan, candidate.step)
        self._untouched_keys = {*plan.missing, *plan.left_alone}
        tiers = plan.saved.tiers_read
        read = partial(
            read_all, plan.targets.reads, self.threads, plan.targets.whole_reads, self.group.timeout
        )
        self.group.agree(self._call, lambda: tiers.update(read()))
        plan.objects_to_ask_again = set(of_all_ranks["again"])
        with torch.inference_mode(False), torch.no_grad():
            unexpected += self.group.agree(self._call, apply, _merge_lists)["unexpected"]
        restored = Restored(
            candidate.step,
            slowest_tier(tiers),
            plan.missing,
            unexpected,
            candidate.home,
            skipped=list(plan.skipped),
        )
        return Outcome(restored, candidate, plan)

    def _check_base(self, plan: Plan, step: int) -> None:
        """Raises, or unless strict warns, if the state lacks the frozen weights that were omitted.

        Collective.
        """

        def merge(reports: list[Any]) -> tuple[list[str], list[str]]:
            differing, unchecked = base_checks.check_together(shares for _, shares in reports)
            return list(dict.fromkeys([key for keys, _ in reports for key in keys] + differing)), unchecked

        check = partial(base_checks.check_locally, plan.targets.base_checks)
        differing, unchecked = self.group.agree(self._call, check, merge)
        if differing and self.request.strict:
            raise messages.another_base(step, differing, has_read=self.has_read)
        if differing:
            plan.warnings.append(f"Step {step} was trained on other frozen weights: {some_of(differing)}.")
        if unchecked:
            plan.warnings.append(
                f"These frozen weights were omitted, and cannot be checked without the ranks that have their "
                f"other shards: {some_of(unchecked)}. A Checkpointer's `restore` checks them."
            )

    def _plan_together(
        self, copy: SaveCopy, offered: set[str] | None
    ) -> tuple[Plan, dict[str, list[Any]], list[str]]:
        """Returns this rank's plan, the lists of all ranks' plans, and the keys that no rank asks for."""
        plans: list[Plan] = []

        def make_plan() -> dict[str, list[Any]]:
            # Only now that there is a save are the objects asked, since `state_dict` may step an optimizer.
            if self.request.template and self._live is None:
                with torch.no_grad():
                    self._live = LiveState(self.request.state)
            plans.append(plan := self._plan(copy, offered))
            unfilled = {*plan.missing, *plan.left_alone}
            if self._untouched_keys is not None and not self._untouched_keys.issuperset(unfilled):
                raise DamagedError("it lacks keys that a damaged save has partly overwritten")
            return {
                "missing": plan.missing,
                "unclaimed": plan.unclaimed(
                    self.rank, self.world_size, only_in_objects=self.request.takes_parts
                ),
                "held_back": plan.held_back,
                "patterns": list({each for patterns in plan.skipped.values() for each in patterns}),
                "again": [*plan.objects_to_ask_again],
                "omits": [True] if plan.targets.base_checks else [],
            }

        of_all_ranks = self.group.agree(self._call, make_plan, _merge_lists)
        return plans[0], of_all_ranks, self._unexpected_keys(plans[0], of_all_ranks["unclaimed"])

    @torch.inference_mode(False)  # or the optimizer could not step the state that is made here
    @torch.no_grad()
    def _plan(self, copy: SaveCopy, offered: set[str] | None) -> Plan:
        """Matches one save to the state. The other ranks' indexes are opened only if they are needed."""
        if copy.candidate.foreign:
            saved = self._open_foreign(copy.candidate)
            plan = self._match(saved, offered, omits_ties=copy.candidate.foreign == foreign.SAFETENSORS)
            self._in_time(partial(saved.finish, plan))
            return plan
        parts = self._parts(copy)
        try:
            return self._match(self._open(parts, all_ranks=self.request.union), offered)
        except NeedAllRanks:
            return self._match(self._open(parts, all_ranks=True), offered)

    def _parts(self, copy: SaveCopy) -> PartOpener:
        in_memory = (
            self.memory.openers(copy.candidate.id) if self.memory and copy.from_memory else self._unpinned
        )
        return PartOpener(copy.candidate, self.run, in_memory, self.group.timeout)

    def _open(self, parts: PartOpener, *, all_ranks: bool) -> CheckpointReader:
        saved = CheckpointReader(
            parts, self.rank, self.world_size, everyone=all_ranks, allow_pickle=self.request.allow_pickle
        )
        if (saved.rank_groups[0].schema.root.notes or {}).get(FLATTENED):  # it was saved through DCP
            key_mapping.conform(saved, self._live, flattened=True)
        return saved

    def _open_foreign(self, candidate: Candidate) -> ForeignCheckpointReader:
        options = ReadOptions(self.rank, self.world_size, self.request.allow_pickle)
        return self._in_time(partial(ForeignCheckpointReader, candidate, self.run, options, self._live))

    def _match(self, saved: CheckpointReader, offered: set[str] | None, *, omits_ties: bool = False) -> Plan:
        if self.request.warm_start.rename:
            renaming.rename(saved, self._live, self.request.warm_start)
        if omits_ties and self._live:
            renaming.add_tied_keys(saved, self._live)
        request, read = self.request, partial(read_all, threads=self.threads, timeout=self.group.timeout)
        try:
            plan = Plan(
                saved,
                self._live,
                read,
                union=request.union,
                strict=request.strict,
                offered=offered,
                warm_start=request.warm_start,
            )
        except DamagedError:
            if saved.classes.unknown:  # plain data could not stand in for such a value, as in a set
                raise messages.unknown_classes(saved.classes.unknown) from None
            raise
        request.extend(plan)
        if request.template and saved.classes.unknown:
            raise messages.unknown_classes(saved.classes.unknown)
        plan.targets.check()
        return plan

    def _unexpected_keys(self, plan: Plan, unclaimed: list[Any]) -> list[str]:
        """Returns the saved keys that no rank asks for. Collective.

        `unclaimed` are the paths, as JSON, that some rank left over. That alone is no error, because a
        pipeline stage leaves to the other stages what is theirs.
        """
        if not unclaimed:
            return []
        paths: list[KeyPath] = [
            tuple(OtherKey(*key) if isinstance(key, list) else key for key in path) for path in unclaimed
        ]
        claimed = set(
            self.group.agree(
                self._call,
                lambda: [number for number, path in enumerate(paths) if plan.claims(path)],
                lambda lists: [*set().union(*lists)],
            )
        )
        return [dotted(path) for number, path in enumerate(paths) if number not in claimed]

    def _warnings(self, outcome: Outcome) -> Iterator[str]:
        candidate = outcome.candidate
        if reasons := self._fallback.reasons():
            yield f"Restored step {candidate.step} after passing over {some_of(reasons, '; ')}."
        if caution := self._fallback.caution(candidate):
            yield caution
        if candidate.was_committed and candidate.folder is None and self.request.step is None:
            yield (
                f"{self.run.path(candidate.home)} is gone, and step {candidate.step} came from memory. To go "
                "back, pass step=; to start afresh, delete the run's whole folder."
            )
        yield from messages.plan_warnings(outcome.plan, candidate, self.rank)


def _is_on_disk(save: Candidate, listed: list[Candidate]) -> bool:
    return any(
        (other.id, other.step) == (save.id, save.step) and other.folder is not None for other in listed
    )


def _merge_lists(reports: list[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    """Joins the ranks' lists key by key, in order and without repeats. Items are compared as JSON text."""
    merged = {key: dict.fromkeys(json.dumps(item) for r in reports for item in r[key]) for key in reports[0]}
    return {key: list(map(json.loads, items)) for key, items in merged.items()}
