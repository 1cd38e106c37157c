"""The file that holds a decoded copy made in one pass: how it is written and recognised.

It is one page of header, then the rows in C order. The header repeats what the copy was made from
and the file's own modification time, so any file that is stale, foreign or edited fails one
comparison and is rebuilt.
"""

from __future__ import annotations

import os
import time

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache.paths import CachePath, digest_of
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.local import file_at, fingerprint_of
from keras_h5seq.readers.contiguous import Strided
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import as_rows

_HEADER_BYTES = 4096


def open_copy(place: CachePath, source: Source) -> Source | None:
    try:
        with open(place.path, "rb") as stream:
            status, header = os.fstat(stream.fileno()), stream.read(_HEADER_BYTES)
    except OSError:
        return None
    size = _HEADER_BYTES + source.shape[0] * source.row_bytes
    is_whole = status.st_size == size and header == _header(place, source, status.st_mtime_ns)
    if not is_whole or place.is_foreign(status):
        return None
    file = file_at(place.path, fingerprint=fingerprint_of(status))
    return Strided(file, _HEADER_BYTES, source.shape, source.dtype)


def write_copy(place: CachePath, source: Source, label: str) -> None:
    """Make the copy, or wait for whichever thread or process is already making it."""
    require_unchanged(source.files)
    size = source.shape[0] * source.row_bytes
    with place.locked():
        if open_copy(place, source):
            return
        with place.draft() as (descriptor, draft):
            place.require_room(size)
            notify.log.info(
                "Decoding %s once into %s (%s)", label, place.path, machine.format_size(size)
            )

            def write(data: memoryview) -> None:
                with place.writing():
                    while data:
                        data = data[os.write(descriptor, data) :]

            # Earlier than any later edit, and exact on file systems that count in two-second steps.
            modified = (int(time.time()) // 2 - 1) * 2 * 10**9
            write(memoryview(_header(place, source, modified)))
            with notify.progress(
                f"Decoding {machine.format_size(size)}", source.shape[0]
            ) as advance:
                for block in source.blocks():
                    write(
                        np.ascontiguousarray(source.read(as_rows(block)))
                        .ravel()
                        .view(np.uint8)
                        .data
                    )
                    advance(len(block))
            require_unchanged(source.files)
            with place.writing():
                if not place.is_private:
                    os.fsync(descriptor)
                os.utime(draft, ns=(modified, modified))
            if not open_copy(place, source):  # never over a good copy that another job is reading
                place.publish(draft)


def _header(place: CachePath, source: Source, modified: int) -> bytes:
    digest = digest_of((os.path.basename(place.path), source.shape, source.dtype.str, modified))
    return f"keras_h5seq decoded copy 2\n{digest}\n".encode().ljust(_HEADER_BYTES, b"\0")
