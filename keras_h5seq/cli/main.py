"""The `keras-h5seq` command. Each subcommand imports what it needs: only `check` needs Keras."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from keras_h5seq import __version__
from keras_h5seq.cli.checking import loader_for
from keras_h5seq.cli.inspection import inspect_files, printable
from keras_h5seq.cli.survey import message_of
from keras_h5seq.write.output import COMPRESSIONS
from keras_h5seq.write.repack import repack
from keras_h5seq.write.repack_plan import RepackSelection

# Exit statuses.
_PROBLEMS = 1
_BAD_USAGE = 2
_INTERRUPTED = 130

_MOST_ERRORS = 10


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):  # names in files may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("note", str(message))
            status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError, TypeError, LookupError, RuntimeError, ImportError) as error:
        _tell("error", message_of(error))
        return _BAD_USAGE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _tell(kind: str, message: str) -> None:
    print(f"keras-h5seq: {kind}: {printable(message)}", file=sys.stderr)


def _inspect(options: argparse.Namespace) -> int:
    errors = inspect_files(options.files, options.locking, options.storage_options, options.json)
    for error in errors[:_MOST_ERRORS]:
        _tell("error", error)
    if len(errors) > _MOST_ERRORS:
        _tell("error", f"{len(errors) - _MOST_ERRORS:,} more files could not be read.")
    return _BAD_USAGE if errors else 0


def _check(options: argparse.Namespace) -> int:
    loader = loader_for(options)
    from keras_h5seq import check

    report = check(loader, full=options.full)
    loader.close()
    print(report)
    if options.full and len(report.bad_rows):
        print(f"\nBad rows: {report.bad_rows.tolist()}")
    if options.plot:
        report.plot(options.plot)
        print(f"\nWrote {options.plot}.")
    return _PROBLEMS if report.problems else 0


def _repack(options: argparse.Namespace) -> int:
    if options.stack and options.axis:
        raise ValueError("--stack makes each file one sample, so --axis does not apply.")
    compression = None if options.compression == "none" else options.compression
    selection = RepackSelection(
        options.keys, options.stack, options.axis, options.locking, options.storage_options
    )
    print(repack(options.files, options.output, selection, compression, options.overwrite))
    return 0


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError("it must be a JSON object")  # not quoted: it may hold secrets


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-h5seq", description="Look at HDF5 training data, and make it fast to shuffle."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str,
        run: Callable[[argparse.Namespace], int],
        summary: str,
        *,
        reads_samples: bool = True,
    ) -> Callable[..., argparse.Action]:
        """Add a subcommand with the options that all have, and return its `add_argument`."""
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        add = sub.add_argument
        add("files", nargs="+", metavar="FILE", help="HDF5 files, URLs, folders or globs")
        add(
            "--storage-options",
            type=_json_object,
            metavar="JSON",
            help="passed to fsspec, for URLs",
        )
        add(
            "--no-locking",
            dest="locking",
            action="store_false",
            default=None,
            help="open files as locking=False does",
        )
        if reads_samples:
            add("--stack", action="store_true", help="each file holds one sample")
            add("--axis", type=int, default=0, help="the axis that counts samples (default: 0)")
        return add

    add = command("inspect", _inspect, "list datasets and suggest a loader", reads_samples=False)
    add("--json", action="store_true", help="print JSON in place of tables")

    add = command(
        "check",
        _check,
        "look for what stops a model learning, in files or in your loader, given as module:name",
    )
    add("-x", metavar="KEY", help="the dataset of inputs (default: as inspect suggests)")
    add("-y", metavar="KEY", help="the dataset of targets")
    add("--x-fields", nargs="+", metavar="NAME", help="the columns of a table that are inputs")
    add("--y-fields", nargs="+", metavar="NAME", help="the columns of a table that are targets")
    add("--unpack", action=argparse.BooleanOptionalAction, help="unpack netCDF's packed values")
    add("--batch-size", type=int, default=32, metavar="N", help="for the speed (default: 32)")
    add("--full", action="store_true", help="also read every row, and list the damaged ones")
    add("--plot", metavar="PNG", help="save a picture of the samples, ranges and classes")

    add = command("repack", _repack, "rewrite or merge files into a layout that shuffles fast")
    add("-o", "--output", required=True, metavar="DST", help="the file to create")
    add("--keys", nargs="+", metavar="KEY", help="datasets, groups or globs (default: all)")
    add("--compression", choices=("none", *COMPRESSIONS), help="of each row (default: none)")
    add("--overwrite", action="store_true", help="replace DST if it exists")
    return parser
