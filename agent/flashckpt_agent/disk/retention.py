"""Removes the saves that the run's policy no longer keeps, and nothing that it did not write."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, named_folders, read_manifest, register
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder


def sort_out(manifests: Iterable[Manifest], policy: pb.Run) -> tuple[list[Manifest], list[Manifest]]:
    """The saves to remove, oldest first, and those that are kept for good."""
    ordered = sorted(manifests, key=lambda manifest: manifest.id)
    rescues = [manifest for manifest in ordered if manifest.rescued]
    ordinary = [manifest for manifest in ordered if not manifest.rescued]
    if not policy.keep_last:
        return rescues[:-1], ordinary[:-1]
    older = ordinary[: -policy.keep_last]
    kept = [manifest for manifest in older if policy.keep_every and manifest.step % policy.keep_every == 0]
    return sorted({*rescues[:-1], *older} - {*kept}, key=lambda manifest: manifest.id), kept


class Retention:
    def __init__(self, run: Folder) -> None:
        self._run = run
        # Folders that are kept for good are not listed again, so a commit costs the same late in a long run.
        self._settled: set[str] = set()
        self._policy = (0, 0)

    def apply(self, policy: pb.Run, committed: pb.Seal, under_way: Collection[SaveId]) -> None:
        if self._policy != (policy.keep_last, policy.keep_every):
            self._policy, self._settled = (policy.keep_last, policy.keep_every), set()
        self._settled.discard(committed.folder or names.step_folder(committed.step))
        newest, named = SaveId.of(committed), named_folders(self._run)
        steps = {name for name in self._run.list() if names.parse_step(name) is not None}
        homes: dict[Manifest, str] = {}
        for name in (steps | named.keys()) - self._settled:
            found = StepFolder.list(self._run.child(name))
            self._forget_absent(name, named.get(name, set()), found, newest)
            if found.committed is not None:
                with suppress(DamagedError):
                    manifest = read_manifest(found.folder, found.committed)
                    at_home = manifest.id in named.get(name, ()) or name == names.step_folder(manifest.step)
                    if at_home and manifest.run_id == policy.id:
                        homes[manifest] = name
            elif name in steps or any(file.save in named[name] for file in found.files.values()):
                _remove_leftovers(found, newest, under_way)
        expired, kept = sort_out(homes, policy)
        self._settled.update(homes[manifest] for manifest in kept)
        for manifest in expired:
            _prune(folder := self._run.child(homes[manifest]), manifest.id)
            if (rest := StepFolder.list(folder)).committed is None:  # a later save of it may have failed
                _remove_leftovers(rest, newest, under_way)

    def _forget_absent(self, name: str, saves: set[SaveId], found: StepFolder, newest: SaveId) -> None:
        for save in saves - {file.save for file in found.files.values()}:
            if save < newest:
                register(self._run).remove(names.entry(save, name))


def _prune(folder: Folder, save: SaveId) -> None:
    """The pending file tells a reader that the manifest is missing on purpose."""
    try:
        folder.claim(names.save_file(save, names.PENDING))
    except FileNotFoundError:  # another node was first
        return
    step = StepFolder.list(folder)
    for name, file in sorted(step.files.items(), key=lambda entry: entry[1].save):
        if file.kind == names.MANIFEST and file.save <= save:
            folder.remove(name)
    folder.sync()
    _remove(step, {file.save for file in step.files.values() if file.save <= save})


def _remove_leftovers(step: StepFolder, newest: SaveId, under_way: Collection[SaveId]) -> None:
    if step.has_metadata and not any(file.kind == names.PENDING for file in step.files.values()):
        return  # someone else's checkpoint, or one of ours that has lost its manifest
    if saves := {f.save for f in step.files.values() if f.save < newest and f.save not in under_way}:
        _remove(step, saves)


def _remove(step: StepFolder, saves: set[SaveId]) -> None:
    staying = (file for file in step.files.values() if file.save not in saves)
    if not any(file.kind in (names.PENDING, names.MANIFEST) for file in staying):
        for name in step.others:
            if name == names.METADATA or names.is_metadata_draft(name):
                step.folder.remove(name)
        step.folder.sync()  # stock PyTorch must never find `.metadata` without its data
    # Indexes go before the data that they vouch for, and the pending file goes last.
    order = {names.INDEX: 0, names.PENDING: 2}
    for name, file in sorted(step.files.items(), key=lambda entry: order.get(entry[1].kind, 1)):
        if file.save in saves:
            step.folder.remove(name)
    step.folder.remove_if_empty()
