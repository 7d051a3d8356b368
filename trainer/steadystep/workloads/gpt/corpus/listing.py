"""From a name or a pattern to the files under it, on a disk or in a bucket."""

import contextlib
import errno
import glob
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from steadystep.store import Location, ObjectPath

_WILDCARD = re.compile(r"[*?[]")


class Entry(NamedTuple):
    path: Location
    size: int | None  # None for a pipe, a broken link and the like


class Folder(NamedTuple):
    path: Location
    entries: list[Entry]  # at any depth, in order of path


def expand(place: Location) -> list[Entry | Folder]:
    """A pattern gives what a shell would. A name that exists is no pattern."""
    found = _in_bucket(place) if isinstance(place, ObjectPath) else _on_disk(place)
    if not found:
        problem = "nothing matches this pattern" if _WILDCARD.search(str(place)) else "No such file or directory"
        raise FileNotFoundError(errno.ENOENT, problem, str(place))
    return found


def _on_disk(place: Path) -> list[Entry | Folder]:
    # Path.glob would match hidden names.
    matches = {place} if place.exists() else set(map(Path, glob.glob(str(place), recursive=True)))  # noqa: PTH207
    outermost = sorted(path for path in matches if matches.isdisjoint(path.parents))
    return [
        Folder(path, [_entry(file) for file in sorted(_visible_files(path))]) if path.is_dir() else _entry(path)
        for path in outermost
    ]


def _entry(path: Path) -> Entry:
    return Entry(path, path.stat().st_size if path.is_file() else None)


def _visible_files(root: Path) -> Iterator[Path]:
    """Follows links, but enters a folder once, and by its own name if it can."""
    waiting, entered = deque([root]), set()
    while waiting:
        if (real := (folder := waiting.popleft()).resolve()) in entered:
            continue
        entered.add(real)
        for entry in sorted(folder.iterdir()):
            if _is_hidden(entry.name):
                continue
            if not entry.is_dir():
                yield entry
            elif entry.is_symlink():
                waiting.append(entry)
            else:
                waiting.appendleft(entry)


def _is_hidden(name: str) -> bool:
    """A ConfigMap has a second copy of each file in a hidden folder, and a volume has a folder only for root."""
    return name.startswith(".") or name == "lost+found"


def _in_bucket(place: ObjectPath) -> list[Entry | Folder]:
    with contextlib.suppress(FileNotFoundError):
        if place.key and (size := place.stat().st_size):  # some stores show a prefix as an empty object
            return [Entry(place, size)]
    pattern = _parts(place)
    fixed = list(itertools.takewhile(lambda part: not _WILDCARD.search(part), pattern))
    sizes = ObjectPath(place.bucket, "/".join(fixed)).sizes()
    found: dict[str, Entry | Folder] = {}
    for path in sorted(sizes, key=_parts):
        parts = _parts(path)
        depth = next((n for n in range(len(fixed), len(parts) + 1) if _matches(parts[:n], pattern)), None)
        if depth is None or any(map(_is_hidden, parts[len(fixed) :])) or parts == fixed:
            continue
        entry, match = Entry(path, sizes[path]), ObjectPath(place.bucket, "/".join(parts[:depth]))
        if match == path:
            found[path.key] = entry
        elif isinstance(folder := found.get(match.key), Folder):
            folder.entries.append(entry)
        else:
            found[match.key] = Folder(match, [entry])
    return list(found.values())


def _parts(path: ObjectPath) -> list[str]:
    return path.key.split("/") if path.key else []


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
