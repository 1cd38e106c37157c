"""Listing a tar archive: its checksum and headers are checked, and its links are followed."""

from __future__ import annotations

import bisect
import posixpath
import tarfile
from typing import Any

from keras_h5seq.names import name_in_archive

_PIECE = 2**20
# Linux follows at most this many links on the way to one file.
_MOST_HOPS = 40
_MOST_FILES_IN_LINKED_FOLDERS = 10**6


class _CheckedInfo(tarfile.TarInfo):
    """A header that raises if it is damaged or missing. `tarfile` would take it for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from error


def members_of(stream: Any, mode: Any) -> dict[str, tarfile.TarInfo]:
    """The member that holds the bytes of each file, by the file's name.

    A link that leads to no file in the archive stands for itself. It is never followed outside.
    """
    archive = tarfile.TarFile.open(fileobj=stream, mode=mode, tarinfo=_CheckedInfo)
    infos = archive.getmembers()
    assert archive.fileobj is not None
    # Reading to the very end also has a compressed stream check its checksum.
    while rest := archive.fileobj.read(_PIECE):
        if any(rest):
            raise tarfile.ReadError("more data follows a header of zeros, which marks its end")

    members: dict[str, tarfile.TarInfo] = {}
    for info in infos:
        name = name_in_archive(info.name)
        if info.islnk():  # a second name for a member that came earlier
            members[name] = members.get(name_in_archive(info.linkname), info)
        elif info.isfile() or info.issym():
            members[name] = info
    return _with_symbolic_links_followed(members)


def _with_symbolic_links_followed(
    members: dict[str, tarfile.TarInfo],
) -> dict[str, tarfile.TarInfo]:
    targets = {name: _target_of(name, members) for name, info in members.items() if info.issym()}
    followed = dict(members)
    for name, target in targets.items():
        if target in members:
            followed[name] = members[target]

    names = sorted(followed)
    for name, target in targets.items():
        is_loop = target == "" or name.startswith(f"{target}/")
        if target is None or is_loop:
            continue
        # "0" is the character after "/", so these are the names that start with the folder's.
        first = bisect.bisect_left(names, f"{target}/")
        for inner in names[first : bisect.bisect_left(names, f"{target}0")]:
            followed[name + inner.removeprefix(target)] = followed[inner]
        if len(followed) - len(members) > _MOST_FILES_IN_LINKED_FOLDERS:
            raise tarfile.ReadError(
                f"its links to folders repeat over {_MOST_FILES_IN_LINKED_FOLDERS:,} files"
            )
    return followed


def _target_of(link: str, members: dict[str, tarfile.TarInfo]) -> str | None:
    """The name that a symbolic link leads to. None if it leaves the archive, or goes round."""
    walked: list[str] = []
    steps_left = link.split("/")[::-1]
    hops = 0
    while steps_left:
        step = steps_left.pop()
        if step == "..":
            if not walked:
                return None
            walked.pop()
        elif step not in ("", "."):
            walked.append(step)
            info = members.get("/".join(walked))
            if info and info.issym():
                hops += 1
                if hops > _MOST_HOPS or posixpath.isabs(info.linkname):
                    return None
                walked.pop()
                steps_left += info.linkname.split("/")[::-1]
    return "/".join(walked)
