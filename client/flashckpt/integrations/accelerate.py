"""Provides an `Accelerator` whose `save_state` and `load_state` write and read flash checkpoints."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

from flashckpt import options
from flashckpt.adapters.deepspeed import is_engine
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.accelerate_calls import SaveCalls
from flashckpt.integrations.accelerate_loaders import TrackedLoader, track
from flashckpt.integrations.open_runs import OpenRuns
from flashckpt.integrations.private.accelerate import prepared_by
from flashckpt.integrations.save_folders import STOCK_FILE, AnyPath, make_folder, restore_folder
from flashckpt.integrations.state_keys import numbered_keys
from flashckpt.integrations.user_errors import check_pickle_allowed, checked_options, warn
from flashckpt.options import DISK, MEMORY, StorageType
from flashckpt.restore.records import Request, Restored
from flashckpt.restore.restorer import Restorer
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.folder_terms import FolderTerms
from flashckpt.save.planner.omission import Omission
from flashckpt.state.rng import RngState
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, MismatchError, UsageError
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import open_folder

_UNSUPPORTED = ("MEGATRON_LM", "XLA")
# A folder with no number is a run of its own, as its parent may hold many jobs. Its save has this name.
_LATEST = "latest"

log = logging.getLogger("flashckpt")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `accelerate.Accelerator` that saves flash checkpoints. It takes all of that one's arguments, and:

    Args:
        disk_every: every so many calls of `save_state` go to disk, and the others stay in memory.
        checkpointer_options: keywords for `flashckpt.Checkpointer`.
    """

    def __init__(
        self,
        *args: Any,
        disk_every: int = 1,
        checkpointer_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._disk_every = options.whole_number("disk_every", disk_every, 1)
        self._options = checked_options(checkpointer_options)
        self._runs, self._omission = OpenRuns(self._open_run), None
        if self._options.get("frozen") == "omit":
            self._omission = Omission(options.copy_threads(1), bool(self._options.get("allow_pickle")))
        # Accelerate lists a model without its DDP wrapper, and only that shows that its weights are replicas.
        self._wrappers_by_model_id: dict[int, Any] = {}
        super().__init__(*args, **kwargs)
        check_supported(self)
        self._save_calls = SaveCalls(has_own_group="process_group" in self._options)
        self._last_save: SaveHandle | None = None
        if self.project_configuration.save_on_each_node:
            raise UsageError("save_on_each_node is not supported: all nodes must share the folder.")

    def save_state(
        self,
        output_dir: AnyPath | None = None,
        safe_serialization: bool = True,
        *,
        storage: StorageType | None = None,
        **save_model_func_kwargs: Any,
    ) -> Path:
        """Saves the state, and returns once it is in memory.

        `storage` overrides `disk_every` for this call.
        """
        _refuse_arguments("save_state", save_model_func_kwargs)
        if not safe_serialization:
            warn("safe_serialization=False has no effect: a flash checkpoint has one format.")
        if self.step % self.gradient_accumulation_steps and not self.sync_gradients:
            warn("save_state was called while gradients accumulate. Those are not saved.")
        earlier_saves, prepared = self.save_iteration, prepared_by(self)
        if self.project_configuration.automatic_checkpoint_naming:
            output_dir = os.path.join(self._automatic_run(), f"checkpoint_{earlier_saves}")
        if output_dir is None:
            raise UsageError("save_state needs a folder, unless automatic_checkpoint_naming is on.")
        if storage is None:
            storage = DISK if (earlier_saves + 1) % self._disk_every == 0 else MEMORY
        storage = options.storage_type(storage)
        if storage is MEMORY and (prepared.save_hooks or prepared.load_hooks):
            raise UsageError("Save and load hooks keep files in a save's folder, so every save must be DISK.")
        run, name = self._locate_save(output_dir)
        self._save_calls.announce()
        checkpointer = self._runs.get(run)
        if storage is DISK:
            self._make_folder(f"{run}/{name or ''}")
        for hook in prepared.save_hooks.values():
            weights = [model.state_dict() for model in prepared.models if not is_engine(model)]
            hook(prepared.models, weights, os.fspath(output_dir))
        named_step = catalog.step_in(name or "")
        step = earlier_saves if named_step is None else named_step
        state = {**self._live_objects(), "rng": RngState().state_dict(), "accelerator": self._progress(name)}
        self.project_configuration.iteration += 1
        self._last_save = handle = checkpointer.save_checkpoint(step, state, storage, folder=name or _LATEST)
        # A script that prunes by itself may have removed its only save, or be about to remove this folder.
        if storage is DISK and self.is_main_process and not self._total_limit() and "://" not in run:
            checkpointer.internals.wait_unless_another_is_on_disk(handle)
        return Path(output_dir)

    def load_state(
        self,
        input_dir: AnyPath | None = None,
        load_kwargs: Mapping[str, Any] | None = None,
        *,
        missing_ok: bool = False,
        strict: bool = True,
        resume_loaders: bool = True,
        **load_model_func_kwargs: Any,
    ) -> Restored | None:
        """Restores the save in `input_dir`, or the newest below it if it is a run's folder.

        If there is none, this raises, or with `missing_ok` returns None. Without `resume_loaders`, each
        loader starts at its epoch's first batch, for a script that skips the used ones itself.
        """
        load_model_func_kwargs.pop("map_location", None)  # tensors are filled where they are
        _refuse_arguments("load_state", {**(load_kwargs or {}), **load_model_func_kwargs})
        if input_dir is None:
            if not self.project_configuration.automatic_checkpoint_naming:
                raise UsageError("load_state needs a folder, unless automatic_checkpoint_naming is on.")
            input_dir = self._automatic_run()
            run, name = open_folder(input_dir).location, None
        else:
            run, name = catalog.locate(input_dir)
        if _may_open(run, name, missing_ok):
            checkpointer = self._runs.get(run)
            restore = partial(self._restore, checkpointer, strict=strict, resume_loaders=resume_loaders)
            if restored := restore_folder(checkpointer, restore, name):
                return restored
        if stock_folder := _find_stock_folder(Path(run, name or "")):
            return self._load_stock_folder(stock_folder, strict)
        if not missing_ok:
            raise AbsentError(f"{input_dir} has no save. To start afresh in that case, pass missing_ok=True.")
        return None

    def wait_for_saves(self) -> None:
        """Waits until the DISK saves are committed, and raises if a save has failed."""
        self._runs.wait()

    def wait_captured(self) -> None:
        """With `overlap`, returns once the weights may change outside `optimizer.step`, as in an EMA swap."""
        if self._last_save:
            self._last_save.wait_captured()

    def end_training(self) -> None:
        """Puts the newest save on disk and frees the memory, and then ends as Accelerate does."""
        self._runs.close()
        super().end_training()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        if self._omission:
            self._omission.look_at(self._live_objects())
        return prepared

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper = super().prepare_model(model, *args, **kwargs)
        if models := prepared_by(self).models:
            self._wrappers_by_model_id[id(models[-1])] = wrapper
        return wrapper

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        untracked = super().prepare_data_loader(data_loader, *args, **kwargs)
        tracked, loaders = track(untracked), prepared_by(self).loaders
        loaders[:] = [tracked if loader is untracked else loader for loader in loaders]
        return tracked

    def free_memory(self, *objects: Any) -> Any:
        self._wrappers_by_model_id.clear()
        return super().free_memory(*objects)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """Skips as Accelerate does, unless the loader was restored and skips the same batches by itself."""
        if isinstance(dataloader, TrackedLoader):
            if num_batches == dataloader.batches_to_skip:
                return dataloader
            _drop_restored_position(dataloader, f"the script skips {num_batches}")
        return super().skip_first_batches(dataloader, num_batches)

    def backward(self, loss: Any, **kwargs: Any) -> None:
        """Notes which loaders the script trains on, and then runs the backward pass."""
        active = self.gradient_state.active_dataloader
        for loader in prepared_by(self).loaders:
            if isinstance(loader, TrackedLoader):
                loader.trained_on |= loader.iterating
                if loader.batches_to_skip and _is_untracked_copy(active, loader):
                    reason = "the script uses a copy (call accelerator.skip_first_batches instead)"
                    _drop_restored_position(loader, reason)
        super().backward(loss, **kwargs)

    def _automatic_run(self) -> str:
        """Returns the folder that holds the saves of `automatic_checkpoint_naming`."""
        return os.path.join(self.project_dir, "checkpoints")

    def _locate_save(self, output_dir: AnyPath) -> tuple[str, str | None]:
        """Returns a save's run and its name there. The next save of an open run asks the storage nothing."""
        save = catalog.split_by_name(output_dir)
        if catalog.is_numbered(save.name) and save.run in self._runs:
            return save
        return save if self.project_configuration.automatic_checkpoint_naming else catalog.locate(output_dir)

    def _make_folder(self, path: str) -> None:
        if not self.is_main_process and not self._total_limit():
            self._save_calls.wait_for_folder()
        make_folder(path)
        if self.is_main_process:
            self._save_calls.say_folder_is_made()

    def _total_limit(self) -> int | None:
        project = self.project_configuration
        return project.total_limit if project.automatic_checkpoint_naming else None

    def _open_run(self, directory: str) -> Checkpointer:
        checkpointer = Checkpointer(directory, **{"keep_last": self._total_limit(), **self._options})
        checkpointer.internals.set_folder_terms(FolderTerms(prunes_whole_folders=bool(self._total_limit())))
        if self._omission:
            checkpointer.internals.use_omission(self._omission)
        return checkpointer

    def _restore(
        self, checkpointer: Checkpointer, name: str | None, *, strict: bool, resume_loaders: bool
    ) -> Restored | None:
        """Calls the load hooks, and then restores all but the models that they have taken."""
        internals, hooked_folder, taken = checkpointer.internals, None, list[str]()
        if prepared_by(self).load_hooks:
            request = Request(template=False, folder=internals.folder_name(name))
            if save := internals.with_restorer(request, Restorer.find):
                hooked_folder, taken = save.home, self._call_load_hooks(checkpointer.directory, save.home)
        live = {key: value for key, value in self._live_objects().items() if key not in taken}
        # A key whose value is None is filled with whatever was saved there.
        state: dict[str, Any] = {**live, "rng": None, "accelerator": None}
        if restored := checkpointer.restore(state, strict=strict, folder=name):
            if restored.folder != hooked_folder:  # that save has turned out to be damaged
                self._call_load_hooks(checkpointer.directory, restored.folder)
            self._restore_progress(state["accelerator"], resume_loaders)
            RngState().load_state_dict(state["rng"])
        return restored

    def _call_load_hooks(self, run: str, name: str) -> list[str]:
        """Returns the keys of the models that the hooks have popped, and so have loaded themselves."""
        prepared = prepared_by(self)
        models = list(prepared.models)
        for hook in prepared.load_hooks.values():
            hook(models, os.path.join(run, "" if name == _LATEST else name))
        if self.distributed_type.value in (
            "FSDP",
            "DEEPSPEED",
        ):  # Accelerate loads those whatever a hook does
            return []
        left = set(map(id, models))
        return [
            key for key, model in numbered_keys("model", prepared.models).items() if id(model) not in left
        ]

    def _live_objects(self) -> dict[str, Any]:
        """Returns the part of the state that a restore fills in place."""
        prepared = prepared_by(self)
        models = [self._wrappers_by_model_id.get(id(model), model) for model in prepared.models]
        return {
            **numbered_keys("model", models),
            **numbered_keys("optimizer", own_optimizers(prepared.optimizers)),
            **numbered_keys("scheduler", prepared.schedulers),
            **numbered_keys("scaler", [] if self.scaler is None else [self.scaler]),
            **numbered_keys("registered", prepared.registered),
        }

    def _progress(self, name: str | None) -> dict[str, Any]:
        """Returns the Accelerator's counters and the loaders' positions, for the save named `name`."""
        prepared = prepared_by(self)
        return {
            "step": self.step,
            "iteration": self.save_iteration + 1,
            "folder": name,
            "registered": len(prepared.registered),
            "loaders": [
                loader.save_position() if isinstance(loader, TrackedLoader) else None
                for loader in prepared.loaders
            ],
        }

    def _restore_progress(self, progress: dict[str, Any], resume_loaders: bool) -> None:
        """Applies what `_progress` returned."""
        prepared = prepared_by(self)
        if progress["registered"] != len(prepared.registered):
            raise MismatchError(
                f"The save holds {progress['registered']} registered objects, and "
                f"{len(prepared.registered)} are registered here."
            )
        self.step, self.project_configuration.iteration = progress["step"], progress["iteration"]
        for loader, saved in zip(prepared.loaders, progress["loaders"]):
            if isinstance(loader, TrackedLoader) and saved:
                loader.load_position(saved)
                if not resume_loaders:
                    loader.restart_epoch()
                elif loader.batches_to_skip and self.is_main_process:
                    log.warning(
                        "A loader goes on after batch %d of epoch %d. If the script skips those batches "
                        "itself, pass resume_loaders=False to load_state.",
                        loader.batches_to_skip,
                        loader.iteration,
                    )

    def _load_stock_folder(self, folder: Path, strict: bool) -> Restored:
        """Has Accelerate load a checkpoint of its own, for a job that switches to flashckpt in mid-run."""
        if prepared_by(self).registered or self.distributed_type.value in ("FSDP", "DEEPSPEED"):
            check_pickle_allowed("Accelerate", folder, self._options)
        super().load_state(str(folder), strict=strict)
        step = catalog.step_in(folder.name) or 0
        if self.project_configuration.automatic_checkpoint_naming:
            self.project_configuration.iteration = step + 1
        return Restored(step, "disk", folder=folder.name)


def check_supported(accelerator: Any) -> None:
    """Raises if the job runs on an engine whose state a Checkpointer cannot reach."""
    if (kind := accelerator.distributed_type.value) in _UNSUPPORTED:
        raise UsageError(f"Flash checkpoints do not support {kind}, which keeps the state in its own engine.")


def own_optimizers(optimizers: Iterable[Any]) -> Iterator[Any]:
    """Yields the torch optimizers inside Accelerate's wrappers, but for those that an engine saves."""
    for optimizer in optimizers:
        if not isinstance(optimizer, DeepSpeedOptimizerWrapper):
            while isinstance(optimizer, AcceleratedOptimizer):
                optimizer = optimizer.optimizer
            yield optimizer


def _refuse_arguments(call: str, arguments: Mapping[str, Any]) -> None:
    if arguments:
        raise UsageError(f"{call} cannot honour {', '.join(arguments)} with flash checkpoints.")


def _may_open(run: str, name: str | None, missing_ok: bool) -> bool:
    """Returns whether `load_state` may open a Checkpointer on `run`.

    Opening a folder makes it a run. That must not happen to a mistyped one, or to `out` for `out/123456`.
    All ranks must answer alike, so other files, which one of them may be writing, do not count.
    """
    if name is None:
        return missing_ok or "://" in run or os.path.isdir(run)
    listing = StepFolder.list(open_folder(run).child(name))
    return bool(listing.files) or listing.has_metadata or catalog.is_run(run)


def _is_untracked_copy(other: Any, loader: Any) -> bool:
    """Returns whether `other` is a copy of `loader`, such as `accelerate.skip_first_batches` makes."""
    return other is not None and not isinstance(other, TrackedLoader) and other.dataset is loader.dataset


def _drop_restored_position(loader: TrackedLoader, reason: str) -> None:
    """Leaves the skipping to the script, and warns that the order of the samples may then differ."""
    if batches := loader.batches_to_skip:
        loader.reset_position()
        warn(
            f"The save was made after {batches} batches of its epoch, but {reason}. The rest of this epoch "
            "may have other samples than in an unbroken run."
        )


def _find_stock_folder(path: Path) -> Path | None:
    """Returns the checkpoint that Accelerate itself wrote at `path`, or the last that it wrote below it."""
    if (path / STOCK_FILE).exists():
        return path
    found = [file.parent for file in path.glob(f"*/{STOCK_FILE}") if catalog.is_numbered(file.parent.name)]
    return max(found, key=lambda folder: (folder / STOCK_FILE).stat().st_mtime_ns, default=None)
