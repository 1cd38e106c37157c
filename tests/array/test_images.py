import io
import struct
import zlib

import h5py
import numpy as np
import pytest
from helpers import assert_same, write
from PIL import Image

from keras_h5seq import H5Array, H5Sequence, write_h5

KINDS = [
    *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
    *[("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
    *[("WEBP", mode) for mode in ("RGB", "RGBA")],
]


def encoded(number, form, mode):
    pixels = np.random.default_rng(number).integers(256, size=(9 + number, 14, 4), dtype="u1")
    Image.fromarray(pixels).convert(mode).save(stream := io.BytesIO(), form)
    return stream.getvalue()


FILES = [encoded(number, *kind) for number, kind in enumerate(KINDS)]


def stored(path, how, files=FILES):
    vectors = [np.frombuffer(each, "i1" if how == "signed" else "u1") for each in files]
    if how in ("opaque", "vectors"):
        rows = map(np.void, files) if how == "opaque" else vectors
        write(path, **{str(k): each for k, each in enumerate(rows)})
        return H5Array(path, "*", stack=True, ragged=how == "vectors")
    with h5py.File(path, "w") as file:
        if how == "fixed":
            file["x"] = [np.pad(each, (0, 3000 - len(each))) for each in vectors]
        elif how == "strings":
            file["x"] = np.array(files)
        else:
            file.create_dataset("x", len(files), h5py.vlen_dtype(vectors[0].dtype))[:] = vectors
    return H5Array(path)


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("how", ["vlen", "signed", "opaque", "vectors", "fixed", "strings"])
@pytest.mark.parametrize(("name", "mode"), [("grayscale", "L"), ("rgb", "RGB"), ("rgba", "RGBA")])
def test_pillows_pixels(tmp_path, how, name, mode):
    pictures = [Image.open(io.BytesIO(each)).convert(mode) for each in FILES]
    array = stored(tmp_path / "a.h5", how)
    whole = array.images(color_mode=name)
    for row, shape, picture in zip(whole, whole.shapes, pictures, strict=True):
        assert_same(row, np.atleast_3d(picture))
        assert tuple(shape) == row.shape
    expected = np.stack([np.atleast_3d(each.resize((5, 8), Image.BILINEAR)) for each in pictures])
    resized = array.images((8, 5), color_mode=name)
    for rows in ([7, 2], [10, 2, 0, 2], slice(None)):
        assert_same(resized[rows], expected[rows])


def test_resized_pictures_are_decoded_once(tmp_path, monkeypatch):
    loader = H5Sequence(x=H5Array(write_h5(tmp_path / "a.h5", {"x": FILES})).images((6, 6)))
    first = loader[0][0]
    monkeypatch.setattr(Image, "open", None)
    assert_same(loader[0][0], first)


def huge_png():
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + FILES[3][24:29]
    return FILES[3][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[3][33:]


@pytest.mark.parametrize(
    ("bad", "message"),
    [(b"<html>", "is corrupt"), (FILES[3][:80], "is corrupt"), (huge_png(), "declares more than")],
)
def test_a_bad_picture_is_named(tmp_path, bad, message):
    array = stored(tmp_path / "a.h5", "vlen", [FILES[0], bad]).images((4, 4))
    with pytest.raises((OSError, ValueError), match=f"row 1 of 'x' in .*a.h5 {message}"):
        array[:]
