"""An `Accelerator` whose `save_state` and `load_state` are flash checkpoints."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer

from flashckpt import options
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations import settings
from flashckpt.integrations.accelerate_loaders import Tracked, track
from flashckpt.integrations.open_runs import OpenRuns
from flashckpt.options import DISK, MEMORY, StorageType
from flashckpt.restore.restorer import Restored
from flashckpt.state.rng import RngState
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, MismatchError, UsageError
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import open_folder

_UNSUPPORTED = ("DEEPSPEED", "MEGATRON_LM", "XLA")
_LATEST = "latest"  # inside a folder without a number, which may be one of many jobs' in its parent
_STOCK_FILE = "random_states_0.pkl"


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes all of `accelerate.Accelerator`'s arguments, and:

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
        self._options = settings.checked_options(checkpointer_options)
        self._runs = OpenRuns(self._open_run)
        self._wrapped: dict[int, Any] = {}  # Accelerate lists a model without its DDP, which proves replicas
        super().__init__(*args, **kwargs)
        check_supported(self)
        if self.project_configuration.save_on_each_node:
            raise UsageError("save_on_each_node is not supported: all nodes must share the folder.")

    def save_state(
        self,
        output_dir: settings.Path | None = None,
        safe_serialization: bool = True,
        *,
        storage: StorageType | None = None,
        **save_model_func_kwargs: Any,
    ) -> Path:
        """Returns once the state is in memory. `storage` overrides `disk_every` for this call."""
        _refuse("save_state", save_model_func_kwargs)
        if not safe_serialization:
            settings.warn("safe_serialization=False has no effect: a flash checkpoint has one format.")
        if self.step % self.gradient_accumulation_steps and not self.sync_gradients:
            settings.warn("save_state was called while gradients accumulate. Those are not saved.")
        count = self.save_iteration
        if self.project_configuration.automatic_checkpoint_naming:
            output_dir = os.path.join(self._automatic_run(), f"checkpoint_{count}")
        if output_dir is None:
            raise UsageError("save_state needs a folder, unless automatic_checkpoint_naming is on.")
        if storage is None:
            storage = MEMORY if (count + 1) % self._disk_every else DISK
        storage = options.storage_type(storage)
        if storage is MEMORY and (self._save_model_state_pre_hook or self._load_model_state_pre_hook):
            raise UsageError("Save and load hooks keep files in a save's folder, so every save must be DISK.")
        run, name = self._locate_save(output_dir)
        checkpointer = self._runs.get(run)
        if storage is DISK:
            settings.make_folder(f"{run}/{name or ''}")
        for hook in self._save_model_state_pre_hook.values():
            hook(self._models, [model.state_dict() for model in self._models], os.fspath(output_dir))
        step = catalog.step_in(name or "")
        state = {**self._state(), "rng": RngState().state_dict(), "accelerator": self._progress(name)}
        self.project_configuration.iteration += 1
        checkpointer.save_checkpoint(count if step is None else step, state, storage, folder=name or _LATEST)
        return Path(output_dir)

    def load_state(
        self,
        input_dir: settings.Path | None = None,
        load_kwargs: Mapping[str, Any] | None = None,
        *,
        missing_ok: bool = False,
        strict: bool = True,
        **load_model_func_kwargs: Any,
    ) -> Restored | None:
        """Loads one save's folder, or the newest save below a run's. `missing_ok`: None if there is none."""
        load_model_func_kwargs.pop("map_location", None)  # tensors are filled where they are
        _refuse("load_state", {**(load_kwargs or {}), **load_model_func_kwargs})
        if input_dir is None:
            if not self.project_configuration.automatic_checkpoint_naming:
                raise UsageError("load_state needs a folder, unless automatic_checkpoint_naming is on.")
            input_dir = self._automatic_run()
            run, name = open_folder(input_dir).location, None
        else:
            run, name = catalog.locate(input_dir)
        state: dict[str, Any] = {**self._state(), "rng": None, "accelerator": None}
        checkpointer = self._runs.get(run) if _may_open(run, name, missing_ok) else None
        if checkpointer and (restored := settings.restore(checkpointer, state, name, strict)):
            self._resume(state["accelerator"], run)
            RngState().load_state_dict(state["rng"])
            return restored
        if stock := _stock_folder(Path(run, name or "")):
            return self._load_stock(stock, strict)
        if not missing_ok:
            raise AbsentError(f"{input_dir} has no save. To start afresh in that case, pass missing_ok=True.")
        return None

    def wait_for_saves(self) -> None:
        """Waits until the DISK saves are committed, and raises if a save has failed."""
        self._runs.wait()

    def end_training(self) -> None:
        """Also puts the newest save on disk, and frees the memory."""
        self._runs.close()
        super().end_training()

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_model(model, *args, **kwargs)
        if self._models:
            self._wrapped[id(self._models[-1])] = prepared
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        tracked = track(prepared)
        self._dataloaders[:] = [tracked if one is prepared else one for one in self._dataloaders]
        return tracked

    def free_memory(self, *objects: Any) -> Any:
        self._wrapped.clear()
        return super().free_memory(*objects)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A restored loader skips by itself, and must not do so twice."""
        if isinstance(dataloader, Tracked):
            if num_batches == dataloader.to_skip:
                return dataloader
            _give_up(dataloader, f"the script skips {num_batches}")
        return super().skip_first_batches(dataloader, num_batches)

    def backward(self, loss: Any, **kwargs: Any) -> None:
        active = self.gradient_state.active_dataloader
        for loader in filter(lambda loader: isinstance(loader, Tracked), self._dataloaders):
            loader.trained_on |= loader.iterating
            if loader.to_skip and _is_copy(active, loader):
                _give_up(loader, "the script uses a copy (call accelerator.skip_first_batches instead)")
        super().backward(loss, **kwargs)

    def _automatic_run(self) -> str:
        """Return the folder that holds the saves of `automatic_checkpoint_naming`."""
        return os.path.join(self.project_dir, "checkpoints")

    def _locate_save(self, output_dir: settings.Path) -> tuple[str, str | None]:
        """Return a save's run and its name there. The next save of an open run asks the storage nothing."""
        save = catalog.split_by_name(output_dir)
        if catalog.is_numbered(save.name) and save.run in self._runs:
            return save
        return save if self.project_configuration.automatic_checkpoint_naming else catalog.locate(output_dir)

    def _open_run(self, directory: str) -> Checkpointer:
        project = self.project_configuration
        keep = project.total_limit if project.automatic_checkpoint_naming else None
        return Checkpointer(directory, **{"keep_last": keep, **self._options})

    def _state(self) -> dict[str, Any]:
        return {
            **_named("model", (self._wrapped.get(id(model), model) for model in self._models)),
            **_named("optimizer", map(bare_optimizer, self._optimizers)),
            **_named("scheduler", self._schedulers),
            **_named("scaler", [] if self.scaler is None else [self.scaler]),
            **_named("registered", self._custom_objects),
        }

    def _progress(self, name: str | None) -> dict[str, Any]:
        return {
            "step": self.step,
            "iteration": self.save_iteration + 1,
            "folder": name,
            "registered": len(self._custom_objects),
            "loaders": [
                one.save_position() if isinstance(one, Tracked) else None for one in self._dataloaders
            ],
        }

    def _resume(self, progress: dict[str, Any], run: str) -> None:
        if progress["registered"] != len(self._custom_objects):
            raise MismatchError(
                f"The save holds {progress['registered']} registered objects, and "
                f"{len(self._custom_objects)} are registered here."
            )
        self.step, self.project_configuration.iteration = progress["step"], progress["iteration"]
        for loader, saved in zip(self._dataloaders, progress["loaders"]):
            if isinstance(loader, Tracked) and saved:
                loader.load_position(saved)
        for hook in self._load_model_state_pre_hook.values():
            hook(list(self._models), os.path.join(run, progress["folder"] or ""))

    def _load_stock(self, folder: Path, strict: bool) -> Restored:
        """A job that switches in mid-run starts from a folder that Accelerate itself wrote."""
        if self._custom_objects or self.distributed_type == accelerate.DistributedType.FSDP:
            settings.check_pickle_allowed("Accelerate", folder, self._options)
        super().load_state(str(folder), strict=strict)
        step = catalog.step_in(folder.name) or 0
        if self.project_configuration.automatic_checkpoint_naming:
            self.project_configuration.iteration = step + 1
        return Restored(step, "disk", folder=folder.name)


def check_supported(accelerator: Any) -> None:
    if (kind := accelerator.distributed_type.value) in _UNSUPPORTED:
        raise UsageError(f"Flash checkpoints do not support {kind}, which keeps the state in its own engine.")


def bare_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _named(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}_{number}" if number else name: value for number, value in enumerate(values)}


def _refuse(call: str, arguments: Mapping[str, Any]) -> None:
    if arguments:
        raise UsageError(f"{call} cannot honour {', '.join(arguments)} with flash checkpoints.")


def _may_open(run: str, name: str | None, missing_ok: bool) -> bool:
    """Opening a folder makes it a run. That must not happen to a mistyped one, or to `out` for `out/123456`.

    All ranks must answer alike, so other files, which one of them may be writing, do not count.
    """
    if name is None:
        return missing_ok or "://" in run or os.path.isdir(run)
    listing = StepFolder.list(open_folder(run).child(name))
    return bool(listing.files) or listing.has_metadata or catalog.is_run(run)


def _is_copy(other: Any, loader: Any) -> bool:
    return other is not None and not isinstance(other, Tracked) and other.dataset is loader.dataset


def _give_up(loader: Tracked, reason: str) -> None:
    if done := loader.to_skip:
        loader.start_anew()
        settings.warn(
            f"The save was made after {done} batches of its epoch, but {reason}. The rest of this epoch may "
            "have other samples than in an unbroken run."
        )


def _stock_folder(path: Path) -> Path | None:
    if (path / _STOCK_FILE).exists():
        return path
    found = [file.parent for file in path.glob(f"*/{_STOCK_FILE}") if catalog.is_numbered(file.parent.name)]
    return max(found, key=lambda folder: (folder / _STOCK_FILE).stat().st_mtime_ns, default=None)
