"""Encoded pictures as arrays. Pillow decodes and resizes outside the GIL."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import PIL
from PIL import Image

from keras_h5seq import arguments
from keras_h5seq.array.cached import Cached
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows, objects

# Just under where Pillow starts to warn.
MOST_PIXELS = 89_000_000
_FORMATS = ("JPEG", "PNG", "WEBP")
_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}


def images(base: Lazy, size: Any, color_mode: Any) -> Lazy:
    if color_mode not in list(_MODES):
        raise ValueError(
            f"`color_mode` must be one of {', '.join(_MODES)}, but got {color_mode!r}."
        )
    size = None if size is None else arguments.sizes("size", size, 2)
    pictures = Images(base, size, _MODES[color_mode])
    return Cached(pictures) if size else pictures


class Images(View):
    def __init__(self, base: Lazy, size: tuple[int, ...] | None, mode: str) -> None:
        stored, rank = (
            (base.dtype, len(base.shape) - 1) if base.element is None else (base.element, base.rank)
        )
        is_bytes = stored.itemsize == 1 and stored.kind in "iuSV" and rank >= 1
        is_bytes &= rank == 1 or base.element is not None or sum(n > 1 for n in base.shape[1:]) <= 1
        if not is_bytes and not (rank == 0 and stored.kind in "OSV" and not stored.names):
            raise TypeError(
                "images() needs the bytes of a JPEG, PNG or WebP file in each row, but "
                f"{base.label} has rows of {stored} with {rank} axes. Decoded pictures need no "
                "images(); if each dataset is one picture, pass stack=True and ragged=True."
            )
        super().__init__(base, size, mode, PIL.__version__)
        self._size, self._mode, self.rank = size, mode, 3
        self.shape = (base.shape[0], *size, len(mode)) if size else base.shape[:1]
        self.dtype, self.element = (
            (np.dtype(np.uint8), None) if size else (np.dtype(object), np.dtype(np.uint8))
        )

    def read_rows(self, rows: Rows) -> Array:
        pictures = map(self._decoded, rows.tolist(), self._files(rows))
        if self._size is None:
            return objects(map(np.array, pictures))
        values = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for value, picture in zip(values, pictures, strict=True):
            value[...] = picture
        return values

    def shapes(self) -> Rows:
        if self._size:
            return super().shapes()
        shapes = np.full((self.shape[0], 3), len(self._mode))
        for start in range(0, self.shape[0], 64):
            rows = np.arange(start, min(start + 64, self.shape[0]))
            headers = map(self._opened, rows.tolist(), self._files(rows))
            shapes[rows, :2] = [each.size[::-1] for each in headers]
        return shapes

    def _files(self, rows: Rows) -> list[bytes]:
        stored = self.base.read(Selection(rows))
        if stored.dtype != object:  # NumPy's scalars drop zeros
            stored = np.ascontiguousarray(stored).reshape(len(rows), -1).view(np.uint8)
        return [each if isinstance(each, bytes) else np.asarray(each).tobytes() for each in stored]

    def _opened(self, row: int, file: bytes) -> Image.Image:
        try:
            picture = Image.open(io.BytesIO(file), formats=_FORMATS)
            is_too_large = picture.width * picture.height > MOST_PIXELS
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            is_too_large = True
        except Exception:  # a damaged header can raise almost anything
            raise self._corrupt(row, f"its {len(file):,} bytes start with {file[:12]!r}") from None
        if is_too_large:
            raise ValueError(
                f"The picture in {self.base.locate(row)} declares more than {MOST_PIXELS:,} "
                "pixels, which is the limit. Shrink it, or leave it out with take()."
            )
        return picture

    def _decoded(self, row: int, file: bytes) -> Array:
        picture = self._opened(row, file)
        if self._mode != "RGBA":  # Pillow drops it too, but may warn that it does
            picture.info.pop("transparency", None)
        try:
            picture = picture if picture.mode == self._mode else picture.convert(self._mode)
            if self._size and picture.size != self._size[::-1]:
                picture = picture.resize((self._size[1], self._size[0]), Image.Resampling.BILINEAR)
            pixels = picture.tobytes()
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise self._corrupt(row, error) from None
        return np.frombuffer(pixels, np.uint8).reshape(picture.height, picture.width, -1)

    def _corrupt(self, row: int, cause: object) -> OSError:
        return OSError(
            f"The picture in {self.base.locate(row)} is corrupt, or is no JPEG, PNG or WebP file: "
            f"{cause}. Write it again, or leave it out with take()."
        )
