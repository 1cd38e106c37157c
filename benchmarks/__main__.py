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
    training,
    workers,
)

CASES = {
    case.__name__: case
    for case in (
        reading.contiguous,
        reading.chunks,
        decoding.codecs,
        decoding.variable_length,
        decoding.automatic_chunks,
        reading.small_files,
        reading.cold,
        reading.other_axes,
        startup.startup,
        shapes.clips,
        shapes.jpeg,
        shapes.sparse,
        patches.crop,
        patches.patches,
        patches.maps,
        remote.remote,
        peers.peers,
        training.fit,
        workers.workers,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--folder", help="where the data goes; it must be on a real disk")
    parser.add_argument("--chart", metavar="PNG", help="also draw the results")
    parser.add_argument(
        "--scale", action="store_true", help="the large runs, in place of the cases"
    )
    parser.add_argument(
        "--long-file", metavar="FILE", help="for --scale: a dataset of very many rows"
    )
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it all runs")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", "Each shuffled row|This is the third pass")
    size = 0.02 if options.smoke else 1
    timing.SECONDS_A_TURN *= size

    def scratch():
        return tempfile.TemporaryDirectory(prefix="h5seq-benchmark-", dir=options.folder)

    if options.scale:
        from benchmarks import scale

        for run, argument in [
            (scale.many_rows, options.long_file),
            (scale.streaming, 4 * size),
            (scale.predictions, 4 * size),
            (scale.beyond_memory, 30 * size),
        ]:
            with scratch() as folder:
                print(run(Path(folder), argument), flush=True)
        return

    results = []
    for name in options.cases or CASES:
        with scratch() as folder:
            for result in CASES[name](Path(folder), size):
                print(result, flush=True)
                results.append(result)
    if options.chart:
        from benchmarks import chart

        chart.draw(results, options.chart)


if __name__ == "__main__":
    main()
