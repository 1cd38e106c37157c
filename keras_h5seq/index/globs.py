"""Matching names in an archive or a store as `glob` matches the files in a folder."""

from __future__ import annotations

import fnmatch


def matches(name: str, pattern: str) -> bool:
    """`*` stays within one folder, and `**` stands for any number of folders."""
    parts = pattern.split("/")
    positions = {0}  # in the pattern, that the steps of the name so far may have led to
    for step in name.split("/"):
        next_positions = set()
        for position, part in enumerate(parts):
            if position not in positions:
                continue
            if part == "**":
                positions.add(position + 1)  # it may stand for no folder
            if _matches_step(step, part):
                next_positions.add(position + 1)
                if part == "**":
                    next_positions.add(position)  # or for more than this one
        positions = next_positions
    return len(parts) in positions


def is_hidden(name: str, pattern: str) -> bool:
    """Whether a folder or the file in `name` starts with a dot, and no part of `pattern` does."""
    parts = pattern.split("/")
    hidden_steps = [step for step in name.split("/") if step.startswith(".")]
    return not all(any(_matches_step(step, part) for part in parts) for step in hidden_steps)


def _matches_step(step: str, part: str) -> bool:
    if step.startswith(".") and not part.startswith("."):  # no wildcard finds a hidden name
        return False
    return step == part or fnmatch.fnmatchcase(step, part)
