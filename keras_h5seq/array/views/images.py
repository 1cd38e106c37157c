"""Encoded pictures as arrays. Pillow decodes and resizes outside the GIL."""

from __future__ import annotations

import io
from typing import Any

import imagecodecs
import numpy as np
import PIL
from PIL import Image

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.views.cached import Cached
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows, objects

# Just under where Pillow starts to warn.
MOST_PIXELS = 89_000_000
_FORMATS = ("JPEG", "PNG", "WEBP")
_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA", "raw": ""}
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos")
# Where a PNG file gives its bit depth and its colour type, and the channels of each type.
_PNG_DEPTH, _PNG_TYPE, _PNG_CHANNELS = 24, 25, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def images(base: Lazy, size: Any, color_mode: Any, interpolation: Any) -> Lazy:
    mode = _MODES[arguments.choice("color_mode", color_mode, _MODES)]
    method = arguments.choice("interpolation", interpolation, _INTERPOLATIONS)
    size = None if size is None else arguments.sizes("size", size, 2)
    pictures = Images(base, size, mode, Image.Resampling[method.upper()])
    return Cached(pictures) if size else pictures


class Images(View):
    """`mode` is Pillow's, or empty for the stored values, whose kind the first picture sets."""

    def __init__(self, base: Lazy, size: tuple[int, ...] | None, mode: str, method: int) -> None:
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
        super().__init__(base, size, mode, method, PIL.__version__)
        self._size, self._mode, self._method, self.rank = size, mode, method, 3
        (file,) = [b""] if mode else self._files(np.zeros(1, np.int64))
        self._form = (
            (len(mode), np.dtype(np.uint8)) if mode else _stored_form(self._opened(0, file), file)
        )
        channels, dtype = self._form
        self.shape = (base.shape[0], *size, channels) if size else base.shape[:1]
        self.dtype, self.element = (dtype, None) if size else (np.dtype(object), dtype)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        pictures = map(self._decoded, rows.tolist(), self._files(rows, context))
        if self._size is None:
            return objects(np.array(picture, self.element) for picture in pictures)
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for value, picture in zip(values, pictures, strict=True):
            value[...] = picture
        return values

    def shapes(self) -> Rows:
        if self._size:
            return super().shapes()
        shapes = np.full((self.shape[0], 3), self._form[0])
        for start in range(0, self.shape[0], 64):
            rows = np.arange(start, min(start + 64, self.shape[0]))
            headers = map(self._opened, rows.tolist(), self._files(rows))
            shapes[rows, :2] = [each.size[::-1] for each in headers]
        return shapes

    def _files(self, rows: Rows, context: BatchContext | None = None) -> list[bytes]:
        stored = self.base.read(Selection(rows), context)
        if stored.dtype != object:  # NumPy's scalars drop zeros
            stored = np.ascontiguousarray(stored).reshape(len(rows), -1).view(np.uint8)
        files = (each if isinstance(each, bytes) else np.asarray(each).tobytes() for each in stored)
        # Padding would pass for the rest of a file that was cut short. Only WebP can end in zeros.
        return [each if each.startswith(b"RIFF") else each.rstrip(b"\0") for each in files]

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
        if not self._mode:
            (channels, dtype) = _stored_form(picture, file)
            (first_channels, first_dtype) = self._form
            if channels != first_channels or dtype > first_dtype:
                raise ValueError(
                    f"The picture in {self.base.locate(row)} has {channels} channels of {dtype}, "
                    f"but the first has {first_channels} of {first_dtype}. With "
                    'color_mode="raw" they '
                    "must be alike: pass another, or leave it out with take()."
                )
        try:
            return self._converted(picture) if self._mode else self._raw(picture, file)
        except (OSError, ValueError, SyntaxError, EOFError, imagecodecs.PngError) as error:
            raise self._corrupt(row, error) from None

    def _converted(self, picture: Image.Image) -> Array:
        if picture.mode.startswith("I"):  # 16-bit gray, which Pillow would clip and not scale
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if self._mode != "RGBA":  # Pillow drops it too, but may warn that it does
            picture.info.pop("transparency", None)
        picture = self._resized(
            picture if picture.mode == self._mode else picture.convert(self._mode)
        )
        return np.frombuffer(picture.tobytes(), np.uint8).reshape(picture.height, picture.width, -1)

    def _raw(self, picture: Image.Image, file: bytes) -> Array:
        depth = file[_PNG_DEPTH] if picture.format == "PNG" else 8
        if depth == 16:  # Pillow keeps only 8 bits of a colour
            stored = np.atleast_3d(imagecodecs.png_decode(file))[..., : self._form[0]]
        else:
            stored = np.atleast_3d(
                np.asarray(picture.convert("L") if picture.mode == "1" else picture)
            )
            if depth < 8 and picture.mode != "P":  # Pillow has stretched these to 8 bits
                stored = stored // (255 // (2**depth - 1))
        if not self._size or picture.size == self._size[::-1]:
            return stored
        # A palette's indices are never blended, and Pillow would weigh colours by their alpha.
        method = Image.Resampling.NEAREST if picture.mode == "P" else None
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(stored, -1, 0))
        resized = np.stack([np.asarray(self._resized(plane, method)) for plane in planes], axis=-1)
        values: Array = resized.round().clip(0, np.iinfo(stored.dtype).max).astype(stored.dtype)
        return values

    def _resized(self, picture: Image.Image, method: int | None = None) -> Image.Image:
        if not self._size or picture.size == self._size[::-1]:
            return picture
        return picture.resize(
            (self._size[1], self._size[0]), self._method if method is None else method
        )

    def _corrupt(self, row: int, cause: object) -> OSError:
        return OSError(
            f"The picture in {self.base.locate(row)} is corrupt, or is no JPEG, PNG or WebP file: "
            f"{cause}. Write it again, or leave it out with take()."
        )


def _stored_form(picture: Image.Image, file: bytes) -> tuple[int, np.dtype[Any]]:
    """The channels and the dtype of a picture's stored values."""
    if picture.format != "PNG":
        return len(picture.getbands()), np.dtype(np.uint8)
    return _PNG_CHANNELS[file[_PNG_TYPE]], np.dtype("u2" if file[_PNG_DEPTH] == 16 else "u1")
