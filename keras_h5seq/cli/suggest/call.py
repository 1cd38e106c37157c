"""An expression for a loader, which can be printed and can be built."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from keras_h5seq import H5Array


class MethodCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ArrayCall:
    """`H5Array(files, key, **options)`, followed by some of its methods."""

    key: str | None
    options: dict[str, Any]
    methods: tuple[MethodCall, ...] = ()

    @staticmethod
    def of(key: str | None, **options: Any) -> ArrayCall:
        """A call without the options that are false, and so the defaults."""
        return ArrayCall(key, {name: value for name, value in options.items() if value})

    def then(self, method: str, *arguments: Any, **options: Any) -> ArrayCall:
        methods = (*self.methods, MethodCall(method, arguments, options))
        return dataclasses.replace(self, methods=methods)

    def text(self, files: Any) -> str:
        arguments = (files, self.key) if self.key else (files,)
        calls = [MethodCall("H5Array", arguments, self.options), *self.methods]
        return ".".join(_text(*call) for call in calls)

    def build(self, files: Any, **settings: Any) -> H5Array:
        array = H5Array(files, self.key, **self.options, **settings)
        for name, arguments, options in self.methods:
            array = getattr(array, name)(*arguments, **options)
        return array


@dataclasses.dataclass(frozen=True)
class Suggestion:
    """The arrays for a loader, and one sentence on why. With no `x`, it says why there are none."""

    reason: str
    x: ArrayCall | None = None
    y: ArrayCall | None = None
    notes: tuple[str, ...] = ()

    @property
    def arrays(self) -> list[ArrayCall]:
        return [call for call in (self.x, self.y) if call]

    def text(self, files: Any, batch_size: int) -> str:
        """The expression that makes the loader."""
        arrays = self.arrays
        options = arrays[0].options
        are_names = all(
            call.key and not call.methods and call.options == options for call in arrays
        )
        if are_names and set(options) <= {"stack"}:
            keys = [call.key for call in arrays]
            return _text("H5Sequence", (files, *keys), {**options, "batch_size": batch_size})
        sources = [f"{name}={call.text(files)}" for name, call in zip("xy", arrays, strict=False)]
        return f"H5Sequence({', '.join(sources)}, batch_size={batch_size})"


def _text(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    keywords = [f"{key}={value!r}" for key, value in options.items()]
    return f"{name}({', '.join([*map(repr, arguments), *keywords])})"
