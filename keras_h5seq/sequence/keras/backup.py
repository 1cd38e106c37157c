"""A `BackupAndRestore` that also knows the loader's place.

A backup is one file: Keras's weights file, with a JSON record in an attribute, and the arrays
of callbacks and metrics in a group. It replaces the one before by a rename, so a kill at any moment
leaves weights and position that belong together.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path
from typing import Any, Literal

import h5py
import keras
import numpy as np

from keras_h5seq.io import scratch
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.rows import Array
from keras_h5seq.sequence.core import Loader, core_of
from keras_h5seq.sequence.keras import call as calls
from keras_h5seq.sequence.keras import monitors
from keras_h5seq.sequence.keras.dataset import FitCounter

VERSION = 1
_ATTRIBUTE = "keras_h5seq_backup"
_GROUP = "keras_h5seq_arrays"
_LATEST = "latest.weights.h5"
_PREVIOUS = "previous.weights.h5"
_PARTIAL = ".part-"
# What Keras's own callback writes beside its weights file.
_KERAS_RECORD = "training_metadata.json"
_KERAS_FILES = (_KERAS_RECORD, f"{_KERAS_RECORD}.bkp", f"{_LATEST}.bkp")


class Backup(keras.callbacks.BackupAndRestore):
    """The callback that `H5Sequence.backup` returns."""

    def __init__(
        self, loader: Loader, backup_dir: str | os.PathLike[str], strict: bool, **options: Any
    ) -> None:
        if "://" in os.fspath(backup_dir):
            raise ValueError(
                "`backup_dir` must be a local or mounted folder, since a backup is put in place by "
                "a rename, but got a URL."
            )
        super().__init__(os.fspath(backup_dir), **options)
        self._loader = loader
        self._folder = Path(backup_dir)
        self._strict = strict
        self._epoch = 0
        self._loader_epoch = 0
        self._unsaved_steps = 0
        self._last_step = -1
        self._thread = 0
        self._monitors: dict[str, Any] = {}
        # What the metrics had summed up in the epoch that is being resumed.
        self._metric_totals: list[Array] = []

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        callbacks = calls.callback_list_of(self)
        if callbacks is None:
            return
        calls.keep_in_step(callbacks)
        # The monitors reset themselves as training begins, and act as an epoch ends. So this
        # callback moves behind them, to restore and to save what comes of that.
        members = list(callbacks.callbacks)
        self._monitors = monitors.monitors_among(members)
        last = max(map(members.index, [self, *self._monitors.values()]))
        members.remove(self)
        members.insert(last, self)
        callbacks.callbacks = members

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        if not self.model.built:
            raise ValueError(
                "backup() needs a model that is built before fit(). Start it with keras.Input, or "
                "call it on a batch."
            )
        self._unsaved_steps = 0
        self._thread = threading.get_ident()
        self._metric_totals = []
        self._require_names_are_free()
        latest = self._folder / _LATEST
        previous = self._folder / _PREVIOUS
        if latest.exists():
            try:
                self._restore(latest)
            except OSError:
                if _kind_of(previous) != "backup":
                    raise
                self._restore(previous)

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._epoch = epoch
        self._loader_epoch = self._loader.epoch
        self._last_step = -1
        # Keras would start every later `fit` of this model at the restored epoch too.
        calls.begin_fit_at(self.model, None)

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        if threading.get_ident() != self._thread:  # the model would be at another step by now
            raise ValueError("backup() must be passed to fit() in a list: callbacks=[backup].")
        if self._last_step < 0 and not self._is_read_by_fit():
            raise ValueError(
                "backup() must be called on the very loader that fit() is given, not on one that "
                "it was split from or that another dataset wraps."
            )
        self._add_metric_totals()
        self._unsaved_steps += batch - self._last_step  # several, with `steps_per_execution`
        self._last_step = batch
        if self.save_freq == "epoch" or self._unsaved_steps < self.save_freq:
            return
        # A run that resumed from an epoch's last step would skip its validation and its monitors.
        if not self._monitors or self._loader.get_state()["steps"]:
            self._save()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        # A save at the epoch's last step is repeated, to take in what callbacks have done since.
        if self.save_freq == "epoch" or self._unsaved_steps == 0 or self._monitors:
            self._save()

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        calls.begin_fit_at(self.model, None)
        if self.delete_checkpoint:
            self._delete()

    def _add_metric_totals(self) -> None:
        """Add a resumed epoch's earlier steps to the metrics, which its first step has built."""
        totals = self._metric_totals
        if not totals:
            return
        self._metric_totals = []
        variables = self.model.metrics_variables
        if [variable.shape for variable in variables] == [total.shape for total in totals]:
            for variable, total in zip(variables, totals, strict=True):
                variable.assign(variable.numpy() + total)

    def _delete(self) -> None:
        """Remove the backup's own files, and their folder if that leaves it empty."""
        candidates = (self._folder / _PREVIOUS, self._folder / _LATEST)
        ours = [path for path in candidates if _kind_of(path) == "backup"]
        if _keras_epoch_in(self._folder) is not None:
            ours += [self._folder / name for name in _KERAS_FILES]
        scratch.remove(*map(str, ours))
        # The folder may hold other files, or another process of the same run may have removed it.
        with contextlib.suppress(OSError):
            scratch.remove_abandoned(str(self._folder), _PARTIAL)
            self._folder.rmdir()

    def _require_names_are_free(self) -> None:
        """Raise if a save would replace a file that is no backup."""
        latest = self._folder / _LATEST
        previous = self._folder / _PREVIOUS
        replaced = [latest, previous] if self.double_checkpoint else [latest]
        for path in replaced:
            kind = _kind_of(path)
            has_spare = path == latest and _kind_of(previous) == "backup"
            if kind == "other" or (kind == "damaged" and not has_spare):
                raise FileExistsError(
                    f"{path} cannot be read as a backup, and backup() would replace it. Give "
                    "backup() a folder of its own, or if this is a damaged backup, delete it."
                )

    def _is_read_by_fit(self) -> bool:
        """Whether `fit` has been reading the loader in this epoch."""
        counter = core_of(self._loader).progress.counter
        if counter is None:  # torch reads an execution's batches ahead, which may end the epoch
            return bool(self._loader.epoch > self._loader_epoch)
        return isinstance(counter, FitCounter)

    def _save(self) -> None:
        state = self._loader.get_state()
        self._unsaved_steps = 0
        fit_epoch = self._epoch
        if state["steps"] == 0:  # that epoch is over
            fit_epoch += 1
        record = {
            "version": VERSION,
            "fit_epoch": fit_epoch,
            "loader": state,
            "seeds": [variable.numpy().tolist() for variable in _seeds(self.model)],
            "monitors": {name: monitors.state_of(each) for name, each in self._monitors.items()},
        }
        arrays = {
            name: getattr(each, "best_weights", None) for name, each in self._monitors.items()
        }
        if state["steps"]:
            arrays["metrics"] = [variable.numpy() for variable in self.model.metrics_variables]
        self._require_names_are_free()
        self._folder.mkdir(parents=True, exist_ok=True)
        scratch.remove_abandoned(str(self._folder), _PARTIAL)
        draft_prefix = str(self._folder / _PARTIAL)
        latest = self._folder / _LATEST
        with scratch.draft(draft_prefix, ".weights.h5") as draft:
            self.model.save_weights(draft)
            with h5py.File(draft, "r+", locking=False) as file:
                file.attrs[_ATTRIBUTE] = json.dumps(record)
                _write_arrays(file, arrays)
            with open(draft, "rb+") as stream:
                os.fsync(stream.fileno())
            if self.double_checkpoint and _kind_of(latest) == "backup":
                with scratch.draft(draft_prefix) as copy:
                    shutil.copyfile(latest, copy)
                    scratch.publish(copy, str(self._folder / _PREVIOUS), overwrite=True)
            scratch.publish(draft, str(latest), overwrite=True)

    def _restore(self, path: Path) -> None:
        model = self.model
        record = _record_in(path)
        if "loader" in record:
            try:
                self._loader.set_state(record["loader"], strict=self._strict)
            except ValueError as error:
                raise ValueError(
                    f"The backup {path} does not fit this loader. {error} To start anew, "
                    "delete the backup."
                ) from None
        else:
            self._loader.epoch = record["fit_epoch"]
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(str(path))
        for variable, value in zip(_seeds(model), record.get("seeds", ()), strict=False):
            variable.assign(np.array(value, variable.dtype))
        arrays = _arrays_in(path)
        self._metric_totals = arrays.get("metrics", [])
        for name, state in record.get("monitors", {}).items():
            if name in self._monitors:
                monitors.restore(self._monitors[name], state, arrays.get(name, []))
        if any(map(monitors.has_stopped_training, self._monitors.values())):
            calls.begin_fit_at(model, self.params["epochs"])
        else:
            calls.begin_fit_at(model, record["fit_epoch"])


def _write_arrays(file: h5py.File, arrays: dict[str, list[Array] | None]) -> None:
    """Store lists of arrays by name. They go as bytes, since HDF5 has no type for bfloat16."""
    for number, (name, members) in enumerate(arrays.items()):
        group = file.create_group(f"{_GROUP}/{number}", track_order=True)
        group.attrs["name"] = name
        for index, values in enumerate(members or ()):
            group[str(index)] = np.frombuffer(values.tobytes(), np.uint8)
            group[str(index)].attrs["type"] = json.dumps([values.dtype.name, values.shape])


def _arrays_in(path: Path) -> dict[str, list[Array]]:
    def read(dataset: h5py.Dataset) -> Array:
        dtype, shape = json.loads(dataset.attrs["type"])
        return np.frombuffer(dataset[:], dtype).reshape(shape)

    with h5py.File(path, "r", locking=False) as file:
        groups = file.get(_GROUP, {}).values()
        return {group.attrs["name"]: list(map(read, group.values())) for group in groups}


def _kind_of(path: Path) -> Literal["backup", "other", "damaged", "missing"]:
    """A backup is a weights file by this callback or by Keras's own. Any other is the user's."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            has_record = _ATTRIBUTE in file.attrs
    except FileNotFoundError:
        return "missing"
    except HDF5_ERRORS:
        return "damaged"
    if has_record or _keras_epoch_in(path.parent) is not None:
        return "backup"
    return "other"


def _keras_epoch_in(folder: Path) -> int | None:
    """The epoch of a backup by Keras's own callback; None if the folder holds no such backup."""
    with contextlib.suppress(OSError, ValueError):
        match json.loads((folder / _KERAS_RECORD).read_bytes()):
            case {"epoch": int(epoch), "batch": int(), **others} if not others:
                return epoch
    return None


def _record_in(path: Path) -> dict[str, Any]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            text = file.attrs.get(_ATTRIBUTE)
        if text is None:  # left by Keras's own callback, which knows only the epoch
            return {"fit_epoch": _keras_epoch_in(path.parent)}
        record: dict[str, Any] = json.loads(text)
    except HDF5_ERRORS as error:
        raise OSError(
            f"The backup {path} cannot be read ({error}). Delete it to start anew."
        ) from error
    if record.get("version") != VERSION:
        raise ValueError(
            f"The backup {path} has version {record.get('version')!r:.20}, and this keras_h5seq "
            f"reads version {VERSION}. Upgrade the package, or delete the backup to start anew."
        )
    return record


def _seeds(model: keras.Model) -> list[Any]:
    """The random states of layers such as Dropout, which a weights file leaves out."""
    variables = model.non_trainable_variables
    return [variable for variable in variables if "seed_generator" in variable.path]
