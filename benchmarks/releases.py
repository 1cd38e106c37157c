"""An earlier release, imported beside the present package so that one run can time both."""

import contextlib
import functools
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

NAMES = ("H5Array", "H5Sequence")
# The commits that this run compares with.
wanted = []
_folder = tempfile.TemporaryDirectory(prefix="h5seq-releases-")


@functools.cache
def package_at(commit):
    """The package as it was at a commit of this clone, under a name of its own."""
    name, command = f"h5seq_{commit}", ["git", "archive", commit, "keras_h5seq"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            path = Path(_folder.name, member.name.replace("keras_h5seq", name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                files.extractfile(member).read().replace(b"keras_h5seq", name.encode())
            )
    sys.path.append(_folder.name)
    return importlib.import_module(name)


@contextlib.contextmanager
def standing_in(commit):
    """Have every benchmark use the two classes of that release."""
    modules = [each for name, each in sys.modules.items() if name.startswith("benchmarks.")]
    used = [(m, name, getattr(m, name)) for m in modules for name in NAMES if hasattr(m, name)]
    for module, name, _ in used:
        setattr(module, name, getattr(package_at(commit), name))
    try:
        yield
    finally:
        for module, name, own in used:
            setattr(module, name, own)
