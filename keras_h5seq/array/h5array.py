"""HDF5 data that indexes like a NumPy array."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_h5seq import arguments, machine
from keras_h5seq.array.adapters import InMemory, lazy_from
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.numpy_functions import called_eagerly, ufunc_called_eagerly
from keras_h5seq.array.stored import open_stored
from keras_h5seq.array.views import labels
from keras_h5seq.array.views.concatenate import Concatenated
from keras_h5seq.array.views.elementwise import Cast, Elementwise, apply_operator
from keras_h5seq.array.views.encode import encoded
from keras_h5seq.array.views.images import images
from keras_h5seq.array.views.indexes import require_index_in_order
from keras_h5seq.array.views.lookup import NO_DEFAULT, looked_up
from keras_h5seq.array.views.mapped import Mapped, reshaped
from keras_h5seq.array.views.pad import Padded
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.segments import segments_of
from keras_h5seq.array.views.stitch import Stitched
from keras_h5seq.array.views.take import take_rows
from keras_h5seq.array.views.transpose import Transposed
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.index.paths import Files
from keras_h5seq.opening.request import CacheOption, make_request
from keras_h5seq.opening.select import is_basic
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.source import descendants
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, as_rows

Sizes = int | Sequence[int]

_MOST_RAGGED_ROWS_AT_ONCE = 256
# Reading and pickling take up to four of Python's 1,000 frames for each view in a chain.
_MOST_CHAINED = 200
# An array that is used twice at each step, as in `x = x * (1 - x)`, doubles its reads each time.
_MOST_READS_FOR_A_ROW = 10_000
# With a NumPy scalar these operators give an ndarray, as released programs expect.
_EAGER_WITH_NUMPY_SCALARS = (np.power, np.floor_divide, np.remainder)


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> Any:
    """The method behind an operator such as `+`."""

    def method(self: H5Array, other: Any) -> Any:
        if isinstance(other, np.generic) and ufunc in _EAGER_WITH_NUMPY_SCALARS:
            return NotImplemented
        if isinstance(other, H5Array):
            if ufunc in (np.equal, np.not_equal):
                return NotImplemented  # identity, so that arrays can be kept in lists and dicts
            other = other._lazy
        lazy = apply_operator(ufunc, self._lazy, other, is_reflected)
        if lazy is None:
            return NotImplemented
        return array_of(lazy)

    method.__doc__ = f"A lazy `np.{ufunc.__name__}`, with a scalar, a list or another `H5Array`."

    return method


class H5Array:
    """A lazy, read-only array over one or many HDF5 datasets.

    `array[rows]` takes an integer, slice, mask or index list, in any order, and returns a new
    NumPy array in native byte order. It can be pickled, and used from threads and forks.

    Example:

    ```python
    images = H5Array("parts/*.h5", "images")
    batch = images[[70_000, 3, 3, -1]]
    ```

    Args:
        files: A path, URL, folder, glob or list, or members of an archive, as in
            `zip://*.h5::data.zip`. Globs and folders sort naturally, `2` before `10`.
        key: A dataset name, a list of names or a glob over names. It may be left out if the file
            holds one dataset or pandas frame.
        stack: Whether each dataset is one sample, as with `np.stack`. Otherwise datasets are
            joined as with `np.concatenate`.
        axis: The axis that counts samples. It comes out first.
        select: Each sample becomes `sample[select]`.
        fields: Columns of a compound dataset, a pandas frame or a group, or genes of an AnnData
            or 10x matrix: one label, or a list.
        unpack: Whether to apply netCDF's `scale_factor`, `add_offset`, `_FillValue` and
            `_Unsigned`, as xarray does. False gives the stored values.
        ragged: Whether samples may differ in shape. The array then has shape `(n,)`, and each
            row is a NumPy array.
        cache: Where to keep a decoded copy of data that is costly to shuffle: `"auto"` for a
            temporary file, a folder to keep it between runs, or False for nowhere.
        locking: Passed to `h5py.File`. False suits file systems without locks.
        storage_options: Passed to fsspec, for URLs.
        on_bad_files: For files that cannot be opened or lack a dataset: "error" raises once for
            all, and "warn" leaves them out.

    Options apply in this order: `fields`, `unpack`, `axis`, join or stack, `select`.
    """

    def __init__(
        self,
        files: Files,
        key: str | Sequence[str] | None = None,
        *,
        stack: bool = False,
        axis: int = 0,
        select: Any = None,
        fields: Any = None,
        unpack: bool = True,
        ragged: bool = False,
        cache: CacheOption = "auto",
        locking: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_bad_files: Literal["error", "warn"] = "error",
    ) -> None:
        request = make_request(
            files,
            key,
            stack=stack,
            axis=axis,
            select=select,
            fields=fields,
            unpack=unpack,
            ragged=ragged,
            cache=cache,
            locking=locking,
            storage_options=storage_options,
            on_bad_files=on_bad_files,
        )
        self._lazy: Lazy = open_stored([request])[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of samples, and then the shape of one. A ragged array has only the number."""
        return self._lazy.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values, in native byte order. It is `object` for a ragged array."""
        return self._lazy.dtype

    @property
    def shapes(self) -> Rows:
        """The shape of each sample, as an `(n, ndim)` array."""
        return np.array(self._lazy.shapes())

    @property
    def classes(self) -> Array:
        """The label that each number stands for, on the result of `encode`."""
        if self._lazy.classes is None:
            raise AttributeError("Only the result of encode() has `classes`.")
        return self._lazy.classes.copy()

    @property
    def ndim(self) -> int:
        """The number of axes, `len(shape)`."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values. As in a NumPy array of objects, a ragged row counts as one."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that `np.asarray(array).nbytes` would give, found without reading."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<H5Array {self.shape} {self.dtype}: {self._lazy.label}>"

    def __getitem__(self, index: Any) -> Any:
        """Read rows into a new NumPy array. Integers and slices may follow, for other axes."""
        if isinstance(index, tuple):
            return self._get_inside(index)
        if arguments.is_integer(index):
            return self[[operator.index(index)]][0]
        if index is ...:
            index = slice(None)
        rows = arguments.row_numbers(index, len(self))
        if isinstance(rows, np.ndarray) and rows.ndim != 1:
            return self[rows.ravel()].reshape((*rows.shape, *self.shape[1:]))
        nbytes = len(rows) * self._lazy.row_bytes
        if nbytes > BLOCK_BYTES:
            what = f"Reading {len(rows):,} rows of {self._lazy.label}"
            machine.require_memory(nbytes, what, "Read fewer at a time, or use an H5Sequence.")
        is_long_slice = isinstance(rows, range) and len(rows) > self._rows_at_once
        if len(rows) and not is_long_slice:
            return self._lazy[as_rows(rows)]
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start in range(0, len(rows), self._rows_at_once):
            piece = slice(start, start + self._rows_at_once)
            values[piece] = self._lazy[as_rows(rows[piece])]
        return values

    def __iter__(self) -> Iterator[Any]:
        """Each row in turn. They are read in blocks."""
        start = 0
        step = 1 if self._lazy.is_ragged else self._rows_at_once
        while start < len(self):
            block = self[start : start + step]
            yield from block
            start += step
            if self._lazy.is_ragged:  # how large such rows are shows only as they come
                largest = max(1, *(sample.nbytes for sample in block))
                step = max(1, min(2 * step, BLOCK_BYTES // largest, _MOST_RAGGED_ROWS_AT_ONCE))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Read all rows, as `np.asarray(array)` does."""
        if copy is False:
            raise ValueError("An H5Array cannot become a NumPy array without a copy.")
        return np.asarray(self[:], dtype)

    # Labels

    def attr(self, name: str) -> H5Array:
        """For each row, the attribute `name` of its dataset, or else of the nearest group above."""
        return array_of(labels.attribute(self._lazy, name))

    def names(self, pattern: str | None = None) -> H5Array:
        """For each row, the text `"<file>:/<dataset>"`.

        With `pattern`, a regular expression, it is what the first group matches in that text.
        """
        return array_of(labels.names(self._lazy, pattern))

    def encode(self, classes: Sequence[Any] | None = None) -> H5Array:
        """Each label's position in `classes`, by default the distinct labels in sorted order."""
        return array_of(encoded(self._lazy, classes))

    def lookup(self, values: Any, keys: Any = None, *, default: Any = NO_DEFAULT) -> H5Array:
        """For each row, the value whose key is that row's label.

        Args:
            values: A dict, a Series or a DataFrame, or any array with `keys`.
            keys: The key of each of the values, if `values` has no keys of its own.
            default: The value for labels that have no key. Without one, they raise.
        """
        if isinstance(values, H5Array):
            table = values._lazy
        else:
            table = lazy_from(values) or values
        return array_of(looked_up(self._lazy, table, keys, default))

    # Shapes and values, as in NumPy. The sample axis stays first, and keeps its length.

    def transpose(self, *axes: Any) -> H5Array:
        """A lazy `ndarray.transpose` that keeps the sample axis first: `transpose(0, 2, 3, 1)`."""
        return array_of(Transposed(self._lazy, _unpacked(axes)))

    def reshape(self, *shape: Any) -> H5Array:
        """A lazy `ndarray.reshape` that keeps the number of samples: `reshape(-1, 28, 28)`."""
        return array_of(reshaped(self._lazy, _unpacked(shape)))

    def astype(self, dtype: DTypeLike) -> H5Array:
        """A lazy `ndarray.astype`: each batch is cast as it is read."""
        return array_of(Elementwise(Cast(np.dtype(dtype)), [self._lazy]))

    def map(self, function: Callable[..., Any], *others: ArrayLike | H5Array) -> H5Array:
        """`function(rows, *rows_of_others)`, called on whole batches as they are read.

        It must treat each row on its own. A ragged sample comes as a batch of one.
        """
        for other in others:
            require_index_in_order("others", other, [self._lazy.catalog])
        return array_of(Mapped(function, [self._lazy, *map(_as_lazy, others)]))

    __add__ = _operator(np.add)
    __sub__ = _operator(np.subtract)
    __mul__ = _operator(np.multiply)
    __truediv__ = _operator(np.divide)
    __floordiv__ = _operator(np.floor_divide)
    __mod__ = _operator(np.remainder)
    __pow__ = _operator(np.power)
    __radd__ = _operator(np.add, is_reflected=True)
    __rsub__ = _operator(np.subtract, is_reflected=True)
    __rmul__ = _operator(np.multiply, is_reflected=True)
    __rtruediv__ = _operator(np.divide, is_reflected=True)
    __rfloordiv__ = _operator(np.floor_divide, is_reflected=True)
    __rmod__ = _operator(np.remainder, is_reflected=True)
    __rpow__ = _operator(np.power, is_reflected=True)
    __and__ = __rand__ = _operator(np.bitwise_and)
    __or__ = __ror__ = _operator(np.bitwise_or)
    __lt__ = _operator(np.less)
    __le__ = _operator(np.less_equal)
    __gt__ = _operator(np.greater)
    __ge__ = _operator(np.greater_equal)
    __eq__ = _operator(np.equal)
    __ne__ = _operator(np.not_equal)
    __hash__ = object.__hash__

    def __invert__(self) -> H5Array:
        return array_of(Elementwise(np.invert, [self._lazy]))

    def __neg__(self) -> H5Array:
        return array_of(Elementwise(np.negative, [self._lazy]))

    def __abs__(self) -> H5Array:
        return array_of(Elementwise(np.absolute, [self._lazy]))

    def __bool__(self) -> bool:
        is_mask = self._lazy.value_dtype.kind == "b"
        if is_mask and any(isinstance(view, Elementwise) for view in descendants([self._lazy])):
            raise ValueError(
                f"The truth value of {self!r} is ambiguous. Combine masks with &, | and ~, or ask "
                "np.any(mask) or np.all(mask)."
            )
        return True

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        return called_eagerly(function, arguments, options, H5Array)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufunc_called_eagerly(ufunc, method, inputs, options, H5Array)

    # Samples of differing shape

    def pad(self, shape: int | Sequence[int | None] | None = None, *, value: float = 0) -> H5Array:
        """A dense array, padded at the end of each axis to the largest sample.

        With a `shape`, or an integer for the first axis, samples are padded and cut to that.
        """
        return array_of(Padded(self._lazy, shape, value))

    def mask(self) -> H5Array:
        """For a padded array: booleans over the axes that vary, which are True on real values."""
        return array_of(self._lazy.mask())

    def segments(
        self, offsets: ArrayLike | H5Array, *, lengths: ArrayLike | H5Array | None = None
    ) -> H5Array:
        """A ragged array whose row `i` is `self[offsets[i]:offsets[i + 1]]`.

        Args:
            offsets: Where each row starts and, unless `lengths` is given, where the last ends.
            lengths: The length of each row. Rows may then overlap, or come in any order.
        """
        return array_of(segments_of(self._lazy, offsets, lengths))

    def images(
        self,
        size: Sizes | None = None,
        *,
        color_mode: Literal["grayscale", "rgb", "rgba", "raw"] = "rgb",
        interpolation: str | None = None,
    ) -> H5Array:
        """JPEG, PNG or WebP bytes as `uint8` of shape (height, width, channels).

        Args:
            size: The (height, width) to resize to. Without one, the pictures are ragged.
            color_mode: "raw" gives the stored values: a palette's indices, and 16 bits as `uint16`.
            interpolation: As in `keras.utils.load_img`. The default is "bilinear", or with "raw",
                which suits masks, "nearest".
        """
        return array_of(images(self._lazy, size, color_mode, interpolation))

    def take(self, rows: ArrayLike | H5Array, *, within: Any = None, **numpy: Any) -> Any:
        """A lazy `self[rows]`. `rows` may have more axes, for pairs and triplets.

        Args:
            within: A file's path or name for each row, from whose start `rows` then count.
        """
        if numpy:  # such as `axis`, with which callers expect what NumPy would give
            return np.asarray(self).take(np.asarray(rows), **numpy)
        return array_of(take_rows(self._lazy, rows, within))

    # Pieces of samples

    def windows(
        self,
        length: int,
        *,
        stride: int = 1,
        steps: int | slice | None = None,
        groups: ArrayLike | H5Array | None = None,
        across: bool = False,
        pad: tuple[int, int] = (0, 0),
    ) -> H5Array:
        """Sliding windows over the rows.

        ```python
        series = H5Array("series.h5")
        past, future = series.windows(101, steps=slice(100)), series.windows(101, steps=-1)
        ```

        Args:
            length: Time steps in a window.
            stride: Time steps from one window to the next.
            steps: The step or steps to take from each window; all by default.
            groups: One value for each time step. No window crosses a change in it.
            across: Whether windows may cross from one file or dataset to the next, where their
                time coordinates, if they have any, follow on.
            pad: How many times to repeat each series' first step, and its last.
        """
        if isinstance(self._lazy, Windows):
            raise ValueError(
                f"{self!r} holds windows already. Call `windows` on the array they came from."
            )
        return array_of(Windows(self._lazy, length, stride, steps, groups, across, pad))

    def patches(self, size: Sizes, *, stride: Sizes | None = None) -> H5Array:
        """Boxes over the leading axes of each sample, by sample and then in C order.

        `stride` defaults to `size`. A last box on each axis is moved in to end at the edge.
        """
        return array_of(Patches(self._lazy, size, stride))

    def stitch(self, values: ArrayLike | H5Array) -> H5Array:
        """Put samples together from `values` for each of these patches. Overlaps are averaged."""
        if not isinstance(self._lazy, Patches):
            raise ValueError(f"{self!r} holds no patches. Call stitch() on what patches() gave.")
        return array_of(Stitched(self._lazy, _as_lazy(values)))

    # Resources

    def close(self) -> None:
        """Free handles and the temporary copy. The next read opens them again."""
        self._lazy.close()

    def __enter__(self) -> H5Array:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _rows_at_once(self) -> int:
        """The rows in each piece of a long slice, so that their numbers take little memory."""
        return max(1, 4 * BLOCK_BYTES // max(64, self._lazy.row_bytes))

    def _get_inside(self, index: tuple[Any, ...]) -> Any:
        """Index the rows, and then the axes inside them."""
        if not index or index[0] is ...:
            return self[:][index]
        rows = index[0]
        inside = index[1:]
        if rows is None or not is_basic(inside):
            raise IndexError(
                "After the rows, an H5Array takes only integers and slices. Index the result "
                "again, or pass `select`."
            )
        values = np.asarray(self[rows])
        axes_of_rows = values.ndim - (self.ndim - 1)
        return values[(slice(None),) * axes_of_rows + inside]


def concatenate(arrays: Iterable[ArrayLike | H5Array]) -> H5Array:
    """A lazy array of `H5Array`s and in-memory arrays end to end, promoted as in NumPy."""
    parts = []
    if not hasattr(arrays, "shape"):  # a single array would be taken row by row
        parts = [_as_lazy(array) for array in arrays]
    if not parts:
        raise ValueError(
            f"concatenate() needs a list of one or more arrays, but got {arrays!r:.80}."
        )
    return array_of(Concatenated(parts))


def _as_lazy(array: Any) -> Lazy:
    if isinstance(array, H5Array):
        return array._lazy
    return lazy_from(array) or InMemory(ArraySource(in_memory(array, "array")))


def _unpacked(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """Axes or a shape, which NumPy takes one by one or in a tuple."""
    if len(arguments) != 1:
        return arguments
    (only,) = arguments
    if only is None:
        return []
    if isinstance(only, tuple | list | np.ndarray):
        return list(only)
    return arguments


def array_of(lazy: Lazy) -> H5Array:
    """The public array around a lazy source. Raises if too many views are chained in it."""
    remedy = "Do the work in one function and pass that to map(), or join all parts in one call."
    if lazy.depth > _MOST_CHAINED:
        raise ValueError(
            f"{lazy.label} would go through more than {_MOST_CHAINED} methods and operators, one "
            f"after another. {remedy}"
        )
    if lazy.reads_for_a_row > _MOST_READS_FOR_A_ROW:
        raise ValueError(
            f"Each row of {lazy.label} would take more than {_MOST_READS_FOR_A_ROW:,} reads, since "
            f"an array is read anew wherever it is used. {remedy}"
        )
    array = object.__new__(H5Array)
    array._lazy = lazy
    return array


def lazy_of(array: H5Array) -> Lazy:
    """The lazy source inside a public array."""
    return array._lazy
