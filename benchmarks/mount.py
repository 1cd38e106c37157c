"""A folder that behaves as a network mount does: slow, and at times faulty. It needs Linux's FUSE.

The file system runs in a process of its own. The program that started it steers it, and reads its
counts, through a few numbers in a file that both have mapped.
"""

import ctypes.util
import dataclasses
import errno
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

READS, OPENS, READS_TO_FAIL, ERROR_NUMBER, INODE_SHIFT = range(5)
STATUS_FIELDS = ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid", "st_ino")
TIME_FIELDS = ("st_atime", "st_mtime", "st_ctime")
START_SECONDS = 20


class CannotMount(Exception):
    pass


@dataclasses.dataclass
class SlowMount:
    """Shows `source` at `self.folder`, for the length of a `with` block.

    Attributes:
        latency: The seconds that each request takes before its first byte.
        bytes_a_second: The speed of each request. Requests do not slow each other.
        is_direct: Whether the system keeps no pages of the files, as with FUSE's `direct_io`.
        status_seconds: How long the system may remember what `stat` gave.
    """

    source: Path
    latency: float = 0.005
    bytes_a_second: float = 200e6
    is_direct: bool = False
    status_seconds: float = 1

    def __enter__(self):
        if missing := what_is_missing():
            raise CannotMount(f"{missing} is missing")
        self._scratch = Path(tempfile.mkdtemp(prefix="h5seq-mount-", dir=self.source.parent))
        self.folder = self._scratch / "mount"
        self.folder.mkdir()
        self._numbers = np.memmap(self._scratch / "numbers", np.int64, "w+", shape=5)
        settings = json.dumps(dataclasses.asdict(self), default=str)
        self._process = subprocess.Popen([sys.executable, __file__, self._scratch, settings])
        deadline = time.monotonic() + START_SECONDS
        while not os.path.ismount(self.folder):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._end_process()
                raise CannotMount("this system does not allow a FUSE mount")
            time.sleep(0.01)
        return self

    def __exit__(self, *exception):
        subprocess.run([shutil.which("fusermount"), "-uz", self.folder], check=True)
        self._end_process()

    @property
    def reads(self):
        return int(self._numbers[READS])

    @property
    def opens(self):
        return int(self._numbers[OPENS])

    def fail_reads(self, count, error_number=errno.EIO):
        """Have the next `count` reads fail."""
        self._numbers[ERROR_NUMBER] = error_number
        self._numbers[READS_TO_FAIL] = count

    def renumber_inodes(self):
        self._numbers[INODE_SHIFT] += 2**32

    def _end_process(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._scratch)


def what_is_missing():
    """The first thing that a mount needs and this machine lacks; None if it has all."""
    needs = {
        "/dev/fuse": os.path.exists("/dev/fuse"),
        "fusermount": shutil.which("fusermount"),
        "libfuse 2": ctypes.util.find_library("fuse"),
        "fusepy": importlib.util.find_spec("fuse"),
    }
    return next((name for name, is_there in needs.items() if not is_there), None)


def serve(scratch, mount):
    import fuse

    numbers = np.memmap(scratch / "numbers", np.int64, "r+")

    def delay(nbytes=0):
        time.sleep(mount.latency + nbytes / mount.bytes_a_second)

    class FileSystem(fuse.Operations):
        use_ns = True

        def __call__(self, operation, path, *arguments):
            return super().__call__(operation, f"{mount.source}{path}", *arguments)

        def getattr(self, path, descriptor=None):
            delay()
            status = os.stat(path)
            fields = {name: getattr(status, name) for name in STATUS_FIELDS}
            times = {name: getattr(status, f"{name}_ns") for name in TIME_FIELDS}
            fields["st_ino"] += int(numbers[INODE_SHIFT])
            return fields | times

        def readdir(self, path, descriptor):
            delay()
            return os.listdir(path)

        def open(self, path, flags):
            delay()
            numbers[OPENS] += 1
            return os.open(path, flags)

        def read(self, path, size, offset, descriptor):
            delay(size)
            numbers[READS] += 1
            if numbers[READS_TO_FAIL] > 0:
                numbers[READS_TO_FAIL] -= 1
                raise fuse.FuseOSError(int(numbers[ERROR_NUMBER]))
            return os.pread(descriptor, size, offset)

        def write(self, path, content, offset, descriptor):
            delay(len(content))
            return os.pwrite(descriptor, content, offset)

        def truncate(self, path, size, descriptor=None):
            os.truncate(path, size)

        def release(self, path, descriptor):
            os.close(descriptor)

    fuse.FUSE(
        FileSystem(),
        str(scratch / "mount"),
        foreground=True,
        use_ino=True,
        direct_io=mount.is_direct,
        attr_timeout=mount.status_seconds,
        entry_timeout=mount.status_seconds,
    )


if __name__ == "__main__":
    serve(Path(sys.argv[1]), SlowMount(**json.loads(sys.argv[2])))
