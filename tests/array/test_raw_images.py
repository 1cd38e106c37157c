"""Masks, 16-bit pictures and damaged ones, with Pillow and libpng as the oracles."""

import io

import imagecodecs
import numpy as np
import pytest
from helpers import assert_same, write
from PIL import Image

from keras_h5seq import H5Array, write_h5

RNG = np.random.default_rng(0)


def saved(picture, kind="PNG"):
    picture.save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def stored(tmp_path, *files):
    return H5Array(write_h5(tmp_path / "a.h5", {"x": list(map(bytes, files))}))


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_are_scaled_or_kept(tmp_path, channels):
    values = RNG.integers(2**16, size=(6, 8, channels), dtype="u2")
    array = stored(tmp_path, imagecodecs.png_encode(values))
    assert_same(array.images(color_mode="raw")[0], values)
    assert_same(array.images((6, 8))[0], np.broadcast_to(values // 256, (6, 8, 3)).astype("u1"))
    assert_same(
        array.images((3, 4), color_mode="raw", interpolation="nearest")[0], values[1::2, 1::2]
    )


def test_a_palette_mask_keeps_its_classes(tmp_path):
    classes = (RNG.integers(2, size=(9, 9)) * 15).astype("u1")
    (mask := Image.fromarray(classes)).putpalette(RNG.integers(256, size=768, dtype="u1").tobytes())
    array = stored(tmp_path, saved(mask), saved(Image.new("RGB", (9, 9))))
    assert_same(array.images(color_mode="raw")[0], classes[..., None])
    small = array.images((5, 4), color_mode="raw", interpolation="nearest")
    assert_same(small[0][..., 0], np.asarray(mask.resize((4, 5), Image.Resampling.NEAREST)))
    with pytest.raises(
        ValueError, match="row 1 of .* has 3 channels of uint8, but the first has 1"
    ):
        small[1]


@pytest.mark.keras
@pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic", "hamming", "box", "lanczos"])
def test_resizing_is_that_of_load_img(tmp_path, method):
    import keras

    file = saved(Image.fromarray(RNG.integers(256, size=(20, 30, 3), dtype="u1")))
    expected = keras.utils.load_img(io.BytesIO(file), target_size=(7, 9), interpolation=method)
    assert_same(
        stored(tmp_path, file).images((7, 9), interpolation=method)[0], np.asarray(expected)
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_half_a_picture_in_a_padded_row_raises(tmp_path, kind):
    file = saved(Image.fromarray(RNG.integers(256, size=(64, 64, 3), dtype="u1")), kind)
    rows = [
        np.frombuffer(each.ljust(9 * len(file), b"\0"), "u1")
        for each in (file, file[: len(file) // 2])
    ]
    array = H5Array(write(tmp_path / "a.h5", x=rows)).images()
    assert_same(array[0], np.asarray(Image.open(io.BytesIO(file))))
    with pytest.raises(OSError, match="The picture in row 1 of .* is corrupt"):
        array[1]


def test_resizing_a_mask_makes_no_new_class(tmp_path):
    mask = Image.fromarray((RNG.integers(2, size=(9, 9)) * 2).astype("u1"))
    array = stored(tmp_path, saved(mask))
    nearest = np.array(mask.resize((6, 6), Image.Resampling.NEAREST))
    assert_same(array.images((6, 6), color_mode="raw")[0, ..., 0], nearest)
    blended = np.array(mask.resize((6, 6), Image.Resampling.BILINEAR))
    assert_same(array.images((6, 6), color_mode="grayscale")[0, ..., 0], blended)
    assert 1 in array.images((6, 6), color_mode="raw", interpolation="bilinear")[0]
