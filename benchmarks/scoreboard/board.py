"""Running the scoreboard's cases, beside earlier releases."""

import contextlib
import functools
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

from benchmarks.scoreboard import arrays, fitting, loops, process, races, storage, workers, writing

CASES = {
    case.__name__: case
    for case in (
        fitting.fit_on_a_table,
        fitting.fit_on_images,
        fitting.fit_on_wide_rows,
        fitting.small_batches_of_a_subclass,
        fitting.fit_with_slow_steps,
        fitting.fit_in_each_place,
        fitting.fit_on_many_files,
        workers.automatic_workers,
        loops.dense_rows,
        loops.each_codec,
        loops.narrow_rows,
        loops.labels_of_a_subclass,
        loops.start_up,
        storage.cold_disk,
        storage.mounts,
        arrays.reductions,
        arrays.whole_arrays,
        arrays.automatic_chunks,
        arrays.strings,
        writing.writing,
        workers.fixed_workers,
    )
}
# One case has no targets and takes minutes, so it runs only if it is named.
USUAL_CASES = [name for name in CASES if name != workers.fixed_workers.__name__]


def markdown_lines(names, commits, scale, scratch):
    """Runs the cases with these names, and yields each line of the table as it is known.

    Args:
        scratch: Returns a temporary folder for the data of a case.
    """
    yield from races.table_head(commits)
    with contextlib.ExitStack() as stack:
        releases = {commit: stack.enter_context(_checked_out(commit)) for commit in commits}

        @functools.cache
        def server_for(backend):
            return stack.enter_context(process.fork_server(backend))

        for name in names:
            with scratch() as folder:
                for race in CASES[name](Path(folder), scale):
                    rounds = race.rounds if scale == 1 else 1
                    ratios = races.ratios_of(race, server_for(race.backend), releases, rounds)
                    yield races.table_line(race.title, ratios, race.target)


@contextlib.contextmanager
def _checked_out(commit):
    """A folder with the package as it was at a commit of this clone."""
    command = ["git", "archive", commit, "keras_h5seq"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tempfile.TemporaryDirectory(prefix="h5seq-release-") as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield folder
