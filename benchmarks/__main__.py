import argparse
import os
import tempfile
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import (
    decoding,
    patches,
    peers,
    reading,
    remote,
    shapes,
    startup,
    timing,
    transforms,
)
from benchmarks.scoreboard import board

CASES = {
    case.__name__: case
    for case in (
        reading.small_batches,
        reading.contiguous,
        reading.chunks,
        decoding.codecs,
        decoding.variable_length,
        decoding.automatic_chunks,
        reading.small_files,
        reading.other_axes,
        startup.startup,
        shapes.clips,
        shapes.jpeg,
        shapes.sparse,
        transforms.transforms,
        patches.crop,
        patches.patches,
        patches.maps,
        remote.remote,
        remote.without_a_cache,
        peers.peers,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--folder", help="where the data goes; it must be on a real disk")
    parser.add_argument(
        "--scoreboard",
        action="store_true",
        help=f"a Markdown table of the main targets; its cases are {', '.join(board.CASES)}",
    )
    parser.add_argument("--chart", metavar="PNG", help="also draw the results")
    parser.add_argument(
        "--scale", action="store_true", help="the large runs, in place of the cases"
    )
    parser.add_argument(
        "--long-file", metavar="FILE", help="for --scale: a dataset of very many rows"
    )
    parser.add_argument(
        "--beyond-memory", action="store_true", help="the 30 GB files, in place of the cases"
    )
    parser.add_argument(
        "--against", nargs="+", default=[], metavar="COMMIT", help="for --scoreboard: releases"
    )
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it all runs")
    options = parser.parse_args()
    known = board.CASES if options.scoreboard else CASES
    if unknown := set(options.cases) - set(known):
        parser.error(f"unknown case: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", "Each shuffled row|.* not all kept on disk")
    size = 0.02 if options.smoke else 1
    timing.SECONDS_A_TURN *= size

    def scratch():
        return tempfile.TemporaryDirectory(prefix="h5seq-benchmark-", dir=options.folder)

    if options.scoreboard:
        names = options.cases or board.USUAL_CASES
        for line in board.markdown_lines(names, options.against, size, scratch):
            print(line, flush=True)
        return
    if options.scale:
        from benchmarks import scale

        for run, argument in [
            (scale.many_rows, options.long_file),
            (scale.streaming, 4 * size),
            (scale.predictions, 4 * size),
        ]:
            with scratch() as folder:
                print(run(Path(folder), argument), flush=True)
        return
    if options.beyond_memory:
        from benchmarks.beyond_memory import beyond_memory

        with scratch() as folder:
            for line in beyond_memory(Path(folder), 30 * size):
                print(line, flush=True)
        return

    results = []
    for name in options.cases or CASES:
        with scratch() as folder:
            own = list(CASES[name](Path(folder), size))
        print(*own, sep="\n", flush=True)
        results += own
    if options.chart:
        from benchmarks import chart

        chart.draw(results, options.chart)


if __name__ == "__main__":
    main()
