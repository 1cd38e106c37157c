"""The figures by which a change is judged, beside those of earlier releases."""

import tempfile
from pathlib import Path

from benchmarks.scoreboard import fitting, in_memory, storage
from benchmarks.scoreboard.scores import packages_for, table_head

# The cases that call `fit` come last. Given a `PyDataset`, TensorFlow sets the allocator to return
# each large array to the system, which slows some later loops in the process and not others.
CASES = {
    case.__name__: case
    for case in (
        in_memory.dense_rows,
        in_memory.each_codec,
        storage.cold_disk,
        storage.mounts,
        fitting.fit_in_each_place,
        fitting.fit_on_many_files,
        fitting.automatic_workers,
    )
}


def markdown_lines(names, commits, scale, parent_folder):
    """Runs the cases with these names, and yields each line of the table as it is known."""
    packages = packages_for(commits)
    yield from table_head(commits)
    for name in names:
        with tempfile.TemporaryDirectory(prefix="h5seq-benchmark-", dir=parent_folder) as folder:
            for score in CASES[name](Path(folder), scale, packages):
                yield score.table_line(commits)
