"""An expression for a loader, which can be printed and can be built."""

from __future__ import annotations

import dataclasses
from typing import Any

from keras_h5seq import H5Array

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class ArrayCall:
    """`H5Array(files, key, **options)`, followed by some of its methods."""

    key: str | None
    options: dict[str, Any]
    methods: tuple[tuple[str, Arguments], ...] = ()

    @staticmethod
    def of(key: str | None, **options: Any) -> ArrayCall:
        return ArrayCall(key, {name: value for name, value in options.items() if value})

    def then(self, method: str, *arguments: Any, **options: Any) -> ArrayCall:
        return dataclasses.replace(self, methods=(*self.methods, (method, (arguments, options))))

    def text(self, files: Any) -> str:
        start = _text("H5Array", (files, self.key) if self.key else (files,), self.options)
        return start + "".join(f".{_text(name, *arguments)}" for name, arguments in self.methods)

    def build(self, files: Any, **settings: Any) -> H5Array:
        array = H5Array(files, self.key, **self.options, **settings)
        for name, (arguments, options) in self.methods:
            array = getattr(array, name)(*arguments, **options)
        return array


@dataclasses.dataclass(frozen=True)
class Suggestion:
    """`reason` is one sentence. With no `x`, it says why there is no line."""

    reason: str
    x: ArrayCall | None = None
    y: ArrayCall | None = None
    notes: tuple[str, ...] = ()

    @property
    def arrays(self) -> list[ArrayCall]:
        return [each for each in (self.x, self.y) if each]

    def text(self, files: Any, batch_size: int) -> str:
        arrays, options = self.arrays, self.arrays[0].options
        if all(
            e.key and not e.methods and e.options == options and set(options) <= {"stack"}
            for e in arrays
        ):
            return _text(
                "H5Sequence",
                (files, *(e.key for e in arrays)),
                {**options, "batch_size": batch_size},
            )
        sources = ", ".join(
            f"{name}={each.text(files)}" for name, each in zip("xy", arrays, strict=False)
        )
        return f"H5Sequence({sources}, batch_size={batch_size})"


def _text(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    listed = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())]
    return f"{name}({', '.join(listed)})"
