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
_PNG_DEPTH = 24
_PNG_TYPE = 25
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_HEADERS_AT_ONCE = 64


def images(base: Lazy, size: Any, color_mode: Any, interpolation: Any) -> Lazy:
    mode = _MODES[arguments.choice("color_mode", color_mode, _MODES)]
    if interpolation is None:  # stored values may be classes, which must not be blended
        interpolation = "bilinear" if mode else "nearest"
    method = arguments.choice("interpolation", interpolation, _INTERPOLATIONS)
    if size is not None:
        size = arguments.sizes("size", size, 2)
    pictures = Images(base, size, mode, Image.Resampling[method.upper()])
    if size is None:
        return pictures
    return Cached(pictures)


class Images(View):
    """Decoded pictures. They are ragged unless `size` is given.

    `mode` is Pillow's. If it is empty, the stored values are given, and all pictures must have the
    channels and the type of the first.
    """

    def __init__(self, base: Lazy, size: tuple[int, ...] | None, mode: str, method: int) -> None:
        if not _has_rows_of_bytes(base):
            raise TypeError(
                "images() needs the bytes of a JPEG, PNG or WebP file in each row, but "
                f"{base.label} has rows of {base.value_dtype} with {base.sample_rank} axes. "
                "Decoded pictures need no images(); if each dataset is one picture, pass "
                "stack=True and ragged=True."
            )
        super().__init__(base, size, mode, method, PIL.__version__)
        self._size = size
        self._mode = mode
        self._method = method
        self.rank = 3
        dtype: np.dtype[Any] = np.dtype(np.uint8)
        self._channels = len(mode)
        if not mode:
            (first,) = self._files(np.zeros(1, np.int64))
            self._channels, dtype = _stored_form(self._open(0, first), first)
        if size:
            self.shape = (base.shape[0], *size, self._channels)
            self.dtype = dtype
        else:
            self.shape = base.shape[:1]
            self.dtype = np.dtype(object)
            self.element = dtype

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        pictures = map(self._decode, rows.tolist(), self._files(rows, context))
        if self.is_ragged:
            return objects(np.array(picture, self.element) for picture in pictures)
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for value, picture in zip(values, pictures, strict=True):
            value[...] = picture
        return values

    def shapes(self) -> Rows:
        if not self.is_ragged:
            return super().shapes()
        shapes = np.full((self.shape[0], 3), self._channels)
        for start in range(0, self.shape[0], _HEADERS_AT_ONCE):
            rows = np.arange(start, min(start + _HEADERS_AT_ONCE, self.shape[0]))
            pictures = map(self._open, rows.tolist(), self._files(rows))
            shapes[rows, :2] = [(picture.height, picture.width) for picture in pictures]
        return shapes

    def _files(self, rows: Rows, context: BatchContext | None = None) -> list[bytes]:
        """The encoded bytes of each row."""
        stored = self.base.read(Selection(rows), context)
        if stored.dtype != object:  # NumPy's scalars drop zeros
            stored = np.ascontiguousarray(stored).reshape(len(rows), -1).view(np.uint8)
        files = []
        for file in stored:
            if not isinstance(file, bytes):
                file = np.asarray(file).tobytes()
            # Padding would pass for the rest of a file that was cut short. Only WebP can end in 0.
            if not file.startswith(b"RIFF"):
                file = file.rstrip(b"\0")
            files.append(file)
        return files

    def _open(self, row: int, file: bytes) -> Image.Image:
        """Read a picture's header. Its pixels are decoded when they are first used."""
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

    def _decode(self, row: int, file: bytes) -> Array:
        picture = self._open(row, file)
        if not self._mode:
            channels, dtype = _stored_form(picture, file)
            if channels != self._channels or dtype > self.value_dtype:
                raise ValueError(
                    f"The picture in {self.base.locate(row)} has {channels} channels of {dtype}, "
                    f"but the first has {self._channels} of {self.value_dtype}. With "
                    'color_mode="raw" they must be alike: pass another, or leave it out with '
                    "take()."
                )
        try:
            if self._mode:
                return self._in_mode(picture)
            return self._as_stored(picture, file)
        except (OSError, ValueError, SyntaxError, EOFError, imagecodecs.PngError) as error:
            raise self._corrupt(row, error) from None

    def _in_mode(self, picture: Image.Image) -> Array:
        if picture.mode.startswith("I"):  # 16-bit gray, which Pillow would clip and not scale
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if self._mode != "RGBA":  # Pillow drops transparency too, but may warn that it does
            picture.info.pop("transparency", None)
        if picture.mode != self._mode:
            picture = picture.convert(self._mode)
        picture = self._resized(picture, self._method)
        return np.frombuffer(picture.tobytes(), np.uint8).reshape(picture.height, picture.width, -1)

    def _as_stored(self, picture: Image.Image, file: bytes) -> Array:
        stored = _stored_values(picture, file)[..., : self._channels]
        if not self._size or (picture.height, picture.width) == self._size:
            return stored
        # A palette's indices are never blended.
        method = Image.Resampling.NEAREST if picture.mode == "P" else self._method
        # Channels are resized one by one, since Pillow would weigh colours by their alpha.
        planes = []
        for plane in np.moveaxis(stored, -1, 0):
            gray = Image.fromarray(plane.astype(np.float32))
            planes.append(np.asarray(self._resized(gray, method)))
        resized = np.stack(planes, axis=-1).round()
        values: Array = resized.clip(0, np.iinfo(stored.dtype).max).astype(stored.dtype)
        return values

    def _resized(self, picture: Image.Image, method: int) -> Image.Image:
        if not self._size or (picture.height, picture.width) == self._size:
            return picture
        height, width = self._size
        return picture.resize((width, height), method)

    def _corrupt(self, row: int, cause: object) -> OSError:
        return OSError(
            f"The picture in {self.base.locate(row)} is corrupt, or is no JPEG, PNG or WebP file: "
            f"{cause}. Write it again, or leave it out with take()."
        )


def _has_rows_of_bytes(base: Lazy) -> bool:
    """Whether each row is one string of bytes, or an array of single bytes."""
    dtype = base.value_dtype
    if base.sample_rank == 0:
        return dtype.kind in "OSV" and not dtype.names
    if dtype.itemsize != 1 or dtype.kind not in "iuSV":
        return False
    long_axes = [length for length in base.shape[1:] if length > 1]
    return len(long_axes) <= 1


def _stored_form(picture: Image.Image, file: bytes) -> tuple[int, np.dtype[Any]]:
    """The channels and the dtype of a picture's stored values."""
    if picture.format != "PNG":
        return len(picture.getbands()), np.dtype(np.uint8)
    dtype = np.uint16 if file[_PNG_DEPTH] == 16 else np.uint8
    return _PNG_CHANNELS[file[_PNG_TYPE]], np.dtype(dtype)


def _stored_values(picture: Image.Image, file: bytes) -> Array:
    """A picture's values as its file has them, shaped (height, width, channels)."""
    depth = file[_PNG_DEPTH] if picture.format == "PNG" else 8
    if depth == 16:  # Pillow keeps only 8 bits of a colour
        return np.atleast_3d(imagecodecs.png_decode(file))
    if picture.mode == "1":
        picture = picture.convert("L")
    values: Array = np.atleast_3d(np.asarray(picture))
    if depth < 8 and picture.mode != "P":  # Pillow has stretched these to 8 bits
        values = values // (255 // (2**depth - 1))
    return values
