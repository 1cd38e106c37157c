"""What Keras's callbacks that watch a metric have seen so far, for a backup to hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_h5seq.sequence.keras.call import unrecognised

_COUNTS = {
    keras.callbacks.EarlyStopping: ("wait", "best_epoch", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: (),
}


def monitors_among(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Those of the callbacks, each by a name that it has in every run of the program."""
    monitors: dict[str, Any] = {}
    for callback in callbacks:
        kind = _kind_of(callback)
        if kind and getattr(callback, "save_best_only", True):
            name = f"{kind.__name__} of {callback.monitor}"
            earlier = sum(other.startswith(f"{name}, ") for other in monitors)
            monitors[f"{name}, {earlier}"] = callback
    return monitors


def state_of(monitor: Any) -> dict[str, Any]:
    """All but `best_weights`, ready for JSON."""
    names = _COUNTS[_kind_of(monitor)]
    if not all(hasattr(monitor, name) for name in (*names, "best", "monitor_op")):
        raise unrecognised(f"keeps the state of {type(monitor).__name__}")
    state: dict[str, Any] = {name: int(getattr(monitor, name)) for name in names}
    state["best"] = None if monitor.best is None else float(monitor.best)
    if monitor.monitor_op is not None:
        state["mode"] = "min" if monitor.monitor_op(0.0, 1e30) else "max"
    return state


def restore(monitor: Any, state: dict[str, Any], best_weights: Sequence[Any]) -> None:
    # Left to itself, an older Keras finds the mode at the first epoch's end, and resets `best`.
    if "mode" in state and monitor.monitor_op is None and hasattr(monitor, "_set_monitor_op"):
        monitor.mode = state["mode"]
        monitor._set_monitor_op()
    for name in _COUNTS[_kind_of(monitor)]:
        setattr(monitor, name, state[name])
    if state["best"] is not None:
        monitor.best = state["best"]
    if best_weights:
        monitor.best_weights = best_weights


def has_stopped_training(monitor: Any) -> bool:
    return bool(getattr(monitor, "stopped_epoch", 0) and monitor.wait >= monitor.patience)


def _kind_of(callback: Any) -> Any:
    return next((kind for kind in _COUNTS if isinstance(callback, kind)), None)
