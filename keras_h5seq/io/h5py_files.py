"""Opening a file with h5py, and saying why that failed."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import traceback
from collections.abc import Iterator

import h5py
import hdf5plugin  # importing it registers Blosc, Zstd, LZ4 and more, in workers too

from keras_h5seq.machine import format_size

# netCDF4 points HDF5 at filters built for its own copy of the library, which fail in h5py's, and
# hdf5plugin leaves alone whatever seems to be there already.
if "netCDF4" in os.environ.get("HDF5_PLUGIN_PATH", ""):
    _registered = hdf5plugin.get_config().registered_filters
    hdf5plugin.register(tuple(name for name, path in _registered.items() if path == "unknown"))

# What h5py raises when HDF5 reports a failure.
HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)

# HDF5 2.0 has new versions of these messages, for compressed chunks and for complex numbers.
_NEWER_FORMAT = re.compile(r"bad version number for (layout|datatype) message")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# What is often mistaken for HDF5: a pattern for its first bytes, what it is, and the remedy.
_OTHER_FORMATS = (
    (rb"\x1f\x8b", "a gzip archive", "Give it a name that ends in .gz, or unpack it with gunzip."),
    (rb"(?s).{257}ustar", "a tar archive", "Name its members, as in 'tar://*.h5::data.tar'."),
    (rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed archive", "Unpack it first."),
    (
        rb"PK\x03\x04",
        "a zip archive (as .npz and .keras files are)",
        "Name its members, as in 'zip://*.h5::data.zip', or use write_h5.",
    ),
    (rb"MATLAB 5", "an older MATLAB .mat file", "Save it again in MATLAB with save(..., '-v7.3')."),
    (rb"\x0e\x03\x13\x01", "an HDF4 file", "Convert it with h4toh5."),
    (rb"CDF[\x01\x02\x05]", "a netCDF-3 file", "Convert it with nccopy -k nc4."),
    (rb"\x93NUMPY", "a NumPy .npy file", "Pass x=np.load(path, mmap_mode='r'), or use write_h5."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with git lfs pull."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
        "a web page (HTML)",
        "The download saved a page in place of the data: download it again from a direct link.",
    ),
    (rb"\x00\x05\x16\x07", "a macOS metadata file", "Use the file of that name without the '._'."),
)


def open_hdf5(path: str, locking: bool | None, *, despite_writers: bool = False) -> h5py.File:
    """Open `path` read-only, or raise an `OSError` that gives the cause and the remedy.

    With `despite_writers`, a file that another program has locked is opened without locking.
    """
    try:
        return _open(path, locking, despite_writers)
    except HDF5_ERRORS as error:
        raise _explain(path, error) from error


@contextlib.contextmanager
def open_apart(path: str, *, is_self_contained: bool) -> Iterator[h5py.File]:
    """Open, in a worker, a file that its parent has open for writing.

    In a fork, a plain open would reuse the copy of the parent's handle, and write through it.
    Another driver shares nothing. A Python file also gets past the mark that a writer leaves in
    newer formats, but cannot lead on to other files.
    """
    with open(path, "rb") as stream:
        if is_self_contained:
            root = h5py.File(stream, "r")
        else:
            root = h5py.File(path, "r", driver="stdio", locking=False)
        with root:
            yield root


def _open(path: str, locking: bool | None, despite_writers: bool) -> h5py.File:
    try:
        # Readers ask for each chunk once a batch, so HDF5's chunk cache would only hold memory.
        return h5py.File(path, "r", locking=locking, rdcc_nbytes=0)
    except OSError as error:
        if despite_writers and is_locked(error):
            return _open(path, locking=False, despite_writers=False)
        if "flag values don't match" not in str(error):
            raise
        # This process has the file open already, and HDF5 insists on the same setting.
        for setting in (None, False, True):
            try:
                return h5py.File(path, "r", locking=setting, rdcc_nbytes=0)
            except OSError:
                continue
        raise


def _explain(path: str, error: Exception) -> OSError:
    try:
        with open(path, "rb") as stream:
            head = stream.read(512)
            size = os.fstat(stream.fileno()).st_size
    except OSError as cause:
        return type(cause)(
            f"{path} cannot be opened: {cause.strerror}. Check the path and its permissions."
        )
    return explain(path, error, head, size)


def explain(path: str, error: Exception, head: bytes, size: int) -> OSError:
    """Why HDF5 could not open a file of that size, which starts with `head`."""
    text = str(error)
    if "already open for write" in text:  # a mark in the file, which no setting gets past
        return BlockingIOError(
            f"{path} is marked as being written, in SWMR mode or by a program that crashed. Wait "
            "for that program to close it; after a crash, run h5clear -s on the file."
        )
    if is_locked(error):
        return BlockingIOError(
            f"{path} is locked by a program that is writing it. Close that program, or pass "
            "locking=False if the file is complete and will not change."
        )
    if "unable to lock" in text or getattr(error, "errno", None) in (errno.ENOLCK, errno.ENOSYS):
        return OSError(
            f"{path} is on a file system that does not support locks. Pass locking=False."
        )
    if size == 0:
        return OSError(f"{path} is empty (0 bytes). Download or write it again.")
    if "truncated file" in text or (size < 96 and _SIGNATURE.startswith(head[:8])):
        whole = re.search(r"stored_eof = (\d+)", text)
        expected = f" of {format_size(int(whole[1]))}" if whole else ""
        return OSError(
            f"{path} is truncated: it holds {format_size(size)}{expected}, as if a download or "
            "copy was cut short. Download or copy it again."
        )
    for pattern, kind, remedy in _OTHER_FORMATS:
        if re.match(pattern, head):
            return OSError(f"{path} is not an HDF5 file: it is {kind}. {remedy}")
    if "signature not found" in text:
        return OSError(
            f"{path} is not an HDF5 file: it starts with {head[:16]!r}. Check the path, or "
            "convert the data with write_h5."
        )
    return damaged(path, error)


def is_locked(error: Exception) -> bool:
    """Whether another program holds a lock. On Windows, HDF5 gives only the number of the error."""
    if isinstance(error, BlockingIOError):
        return True
    return re.search(r"GetLastError\(\) = 33\b", str(error)) is not None


def was_raised_by_h5py(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames[-1].f_globals.get("__name__", "").startswith("h5py"))


def damaged(what: str, cause: object) -> OSError:
    if _NEWER_FORMAT.search(str(cause)):
        return OSError(
            f"{what} is in a format that HDF5 {h5py.version.hdf5_version} does not know, so it "
            f"needs a newer h5py than {h5py.version.version}. If TensorFlow holds h5py back, write "
            'the file again without libver="latest", where a newer h5py is installed.'
        )
    return OSError(
        f"{what} cannot be read: {cause}. The file may be corrupt: restore it from a good copy."
    )
