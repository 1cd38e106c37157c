"""HDF5 data that indexes like a NumPy array."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_h5seq import machine, notify
from keras_h5seq.array import indexing, numpy_functions, numpy_rules, stats
from keras_h5seq.array.adapters import InMemory, lazy_from
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.numpy_calls import replace_in
from keras_h5seq.array.stored import open_stored
from keras_h5seq.array.views import labels
from keras_h5seq.array.views.concatenate import Concatenated
from keras_h5seq.array.views.elementwise import Cast, Elementwise
from keras_h5seq.array.views.encode import encoded
from keras_h5seq.array.views.images import images
from keras_h5seq.array.views.indexes import require_index_in_order
from keras_h5seq.array.views.lookup import NO_DEFAULT, looked_up
from keras_h5seq.array.views.mapped import Mapped
from keras_h5seq.array.views.pad import Padded
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.segments import segments_of
from keras_h5seq.array.views.stitch import Stitched
from keras_h5seq.array.views.take import take_rows
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.formats.fields import no_such_field
from keras_h5seq.index.paths import Files
from keras_h5seq.opening.request import CacheOption, make_request
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows

Sizes = int | Sequence[int]

_MOST_RAGGED_ROWS_AT_ONCE = 256
# Reading and pickling take up to four of Python's 1,000 frames for each view in a chain.
_MOST_CHAINED = 200
# An array that is used twice at each step, as in `x = x * (1 - x)`, doubles its reads each time.
_MOST_READS_FOR_A_ROW = 10_000
# A number in a Python list takes so much, with the list's pointer to it.
_BYTES_OF_A_LISTED_VALUE = 32


def _in_place(operation: Callable[[Any, Any], Any]) -> Any:
    """The method behind an operator such as `+=`."""

    def method(self: H5Array, other: Any) -> Any:
        result = operation(self, other)
        if not isinstance(result, H5Array) or result.shape != self.shape:
            return result
        dtype = self._lazy.value_dtype
        if result._lazy.value_dtype != dtype and np.can_cast(
            result._lazy.value_dtype, dtype, "same_kind"
        ):
            result = result.astype(dtype)
        self._lazy = result._lazy
        return self

    return method


def _method(function: Callable[..., Any]) -> Any:
    """The method of an ndarray that does what one of NumPy's functions does."""

    def method(self: H5Array, *arguments: Any, **options: Any) -> Any:
        return function(self, *arguments, **options)

    method.__doc__ = f"As `np.{function.__name__}(array, ...)`."
    return method


class H5Array(np.lib.mixins.NDArrayOperatorsMixin):
    """A NumPy array that stays on disk, in one or many HDF5 datasets. Its files are only read.

    What makes each row from the same row, as `x / 255`, `x[..., None]` and `np.log1p(x)` do, gives
    another `H5Array`. Reductions such as `x.mean(axis=0)` take one pass. Picking rows, as in
    `x[:100]`, gives a new NumPy array, and anything else loads the array if it fits in memory.
    It can be pickled, and used from threads and forks.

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

    @property
    def columns(self) -> list[Hashable]:
        """The labels of a frame's columns, of a list of `fields`, or of the fields of records."""
        columns = self._lazy.columns
        if columns is None:
            raise AttributeError(f"{self!r} is no frame, list of `fields` or records.")
        return list(columns)

    def __getitem__(self, index: Any) -> Any:
        """As in NumPy. `array[:, ...]` and columns by name stay on disk, and rows are read."""
        if _is_label(index) and (columns := self._lazy.columns) is not None:
            for name in index if isinstance(index, list) else [index]:
                if name not in columns and name.partition("/")[0] not in columns:
                    raise no_such_field(name, columns, self._lazy.label)
            return array_of(self._lazy.with_fields(index))
        return _wrap(indexing.get_item(self._lazy, index))

    def __setitem__(self, index: Any, values: Any) -> None:
        raise TypeError(
            f"{self!r} is read-only. To replace values lazily, use np.where(mask, values, array). "
            "To change a copy in memory, take np.asarray(array)."
        )

    def __iter__(self) -> Iterator[Any]:
        """Each row in turn. They are read in blocks."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "adapt" and notify.package_of(caller) == "keras":
            return self._batches_to_adapt(caller.f_locals["self"])
        return self._rows()

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Read all rows, as `np.asarray(array)` does."""
        if copy is False:
            raise ValueError("An H5Array cannot become a NumPy array without a copy.")
        array = self
        if dtype is not None and np.dtype(dtype).kind in "biufc" and self.dtype != object:
            array = self.astype(dtype)  # piece by piece, so that only the result must fit
        return np.asarray(indexing.load(array._lazy), dtype)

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

    # As in NumPy

    def transpose(self, *axes: Any) -> Any:
        """As `ndarray.transpose`. It stays on disk if the rows stay first."""
        return _wrap(numpy_rules.transpose(self._lazy, _unpacked(axes)))

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """As `ndarray.reshape`. It stays on disk if the number of rows stays."""
        return _wrap(numpy_rules.reshape(self._lazy, tuple(_unpacked(shape)), order))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> H5Array:
        """As `ndarray.astype`. Each batch is cast as it is read, whatever `copy` says."""
        return array_of(Elementwise(Cast(np.dtype(dtype)), [self._lazy]))

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        """As `np.clip(array, min, max)`."""
        return np.clip(self, min, max, **options)

    def copy(self) -> H5Array:
        """Another `H5Array` with the same values, which an operator such as `/=` leaves alone."""
        return array_of(self._lazy)

    def tolist(self) -> Any:
        """All the values, as nested Python lists."""
        nbytes = self.size * _BYTES_OF_A_LISTED_VALUE
        machine.require_free_memory(nbytes, f"A list of {self!r}", indexing.LAZY_WAYS)
        return self[:].tolist()

    @property
    def T(self) -> Any:
        """As `array.transpose()`."""
        return self.transpose()

    @property
    def real(self) -> Any:
        """As `np.real(array)`."""
        return np.real(self)

    @property
    def imag(self) -> Any:
        """As `np.imag(array)`."""
        return np.imag(self)

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argsort = _method(np.argsort)
    conj = _method(np.conjugate)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    flatten = _method(np.ravel)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    nonzero = _method(np.nonzero)
    prod = _method(np.prod)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = _method(np.round)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    trace = _method(np.trace)
    var = _method(np.var)

    def map(self, function: Callable[..., Any], *others: ArrayLike | H5Array) -> H5Array:
        """`function(rows, *rows_of_others)`, called on whole batches as they are read.

        It must treat each row on its own. A ragged sample comes as a batch of one.
        """
        for other in others:
            require_index_in_order("others", other, [self._lazy.catalog])
        return array_of(Mapped(function, [self._lazy, *map(_as_lazy, others)]))

    # NumPy's arrays give these three operators results that their ufuncs do not.

    def __eq__(self, other: object) -> Any:
        return _wrap(numpy_functions.call_operator(operator.eq, _unwrap([self, other])))

    def __ne__(self, other: object) -> Any:
        return _wrap(numpy_functions.call_operator(operator.ne, _unwrap([self, other])))

    def __pow__(self, other: Any) -> Any:
        return _wrap(numpy_functions.call_operator(operator.pow, _unwrap([self, other])))

    __hash__ = object.__hash__
    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__ = _in_place(operator.lshift)
    __irshift__ = _in_place(operator.rshift)
    __imatmul__ = _in_place(operator.matmul)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of {self!r} is ambiguous. Ask array.any() or array.all(), and "
                "combine masks with &, | and ~."
            )
        return bool(self[:])

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        options = {name: _unwrap(value) for name, value in options.items()}
        return _wrap(numpy_functions.call_function(function, _unwrap(arguments), options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options = {name: _unwrap(value) for name, value in options.items()}
        return _wrap(numpy_functions.call_ufunc(ufunc, method, _unwrap(inputs), options))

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

    def take(self, rows: ArrayLike | H5Array, *, within: Any = None) -> H5Array:
        """A lazy `self[rows]`. `rows` may have more axes, for pairs and triplets.

        Args:
            within: A file's path or name for each row, from whose start `rows` then count.
        """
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

    def _rows(self) -> Iterator[Any]:
        start = 0
        step = 1 if self._lazy.is_ragged else indexing.rows_at_once(self._lazy)
        while start < len(self):
            block = self[start : start + step]
            yield from block
            start += step
            if self._lazy.is_ragged:  # how large such rows are shows only as they come
                largest = max(1, *(sample.nbytes for sample in block))
                step = max(1, min(2 * step, BLOCK_BYTES // largest, _MOST_RAGGED_ROWS_AT_ONCE))

    def _batches_to_adapt(self, layer: Any) -> Iterator[Array]:
        """A Keras layer takes each item of an iterable for a batch, where an array has rows."""
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        # With one value a row, `Normalization` takes each row for a feature unless `axis` is None.
        is_by_feature = "Normalization" in kinds and (self.ndim > 1 or not layer.axis)
        is_lookup = bool(kinds & {"IndexLookup", "TextVectorization"})
        # Other layers, such as `Discretization`, find other values in pieces than in one array.
        if not (is_lookup or is_by_feature):
            yield self[:]
            return
        for block in self._lazy.blocks(stats.PASS_BYTES):
            values = self[block.start : block.stop]
            yield values[:, None] if is_lookup and self.ndim == 1 else values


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


def _wrap(result: Any) -> Any:
    if isinstance(result, np.ndarray):  # as for most reads, which must be quick
        return result
    return replace_in(result, Lazy, array_of)


def _unwrap(value: Any) -> Any:
    return replace_in(value, H5Array, lazy_of)


def _is_label(index: Any) -> bool:
    """Whether an index names columns. Labels that are numbers would be taken for rows."""
    if isinstance(index, list):
        return bool(index) and all(isinstance(name, str) for name in index)
    return isinstance(index, str)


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
    _ = lazy.working_bytes  # found view by view now, since all at once would recurse too deeply
    array = object.__new__(H5Array)
    array._lazy = lazy
    return array


def lazy_of(array: H5Array) -> Lazy:
    """The lazy source inside a public array."""
    return array._lazy
