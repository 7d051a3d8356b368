"""Chooses which files of a folder are shipped, and reads them."""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from steadystep.contract.output import MODEL, RUN
from steadystep.contract.steplog import STEP_LOG
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import columns
from steadystep_operator.cli.submission.credentials import holds_private_key, is_named_as_credentials
from steadystep_operator.cli.submission.ignoring import IgnoreRules

MAX_FILES = 10_000
MAX_BYTES = 64 * 2**20
_LARGEST_SHOWN = 5
_REMEDY = "List in .gitignore what the job does not need. Data belongs on a volume, and large packages in the image."


@dataclass(frozen=True)
class File:
    content: bytes
    is_executable: bool = False


@dataclass
class Selection:
    """All by their paths below the folder."""

    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # to the path that each leads to
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason


def select(folder: Path, job_file: Path) -> Selection:
    if not folder.is_dir():
        raise UsageError(f"--workdir: there is no folder {folder}")
    try:
        return _select(folder.resolve(), job_file.resolve())
    except OSError as error:
        raise UsageError(f"--workdir: {error.filename} cannot be read: {error.strerror}") from None


def too_large(complaint: str, sizes: Mapping[str, int]) -> UsageError:
    largest = [(size_text(size), name) for name, size in Counter(sizes).most_common(_LARGEST_SHOWN)]
    lines = [f"--workdir: {complaint}. The largest files:", *(f"  {line}" for line in columns(largest)), _REMEDY]
    return UsageError("\n".join(lines))


def size_text(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def _select(root: Path, job_file: Path) -> Selection:
    selection = Selection()
    sizes: dict[str, int] = {}
    links: dict[str, Path] = {}
    for path, found, reason in _walk(root, IgnoreRules.above(root)):
        name = path.relative_to(root).as_posix()
        # The job file is no code: with it, a longer duration would count as another version.
        if reason := reason or ("the job file" if path == job_file else None):
            selection.left_out[name + "/" * stat.S_ISDIR(found.st_mode)] = reason
        elif stat.S_ISLNK(found.st_mode):
            links[name] = Path(os.path.realpath(path))
        else:
            sizes[name] = found.st_size
        if len(sizes) + len(links) > MAX_FILES:
            ((crowded, _),) = Counter(one.partition("/")[0] for one in (*sizes, *links)).most_common(1)
            raise UsageError(f"--workdir: has over {MAX_FILES:,} files, the limit; many are in {crowded}. {_REMEDY}")
    if (total := sum(sizes.values())) > MAX_BYTES:
        raise too_large(f"holds {size_text(total)}, and the limit before compression is {size_text(MAX_BYTES)}", sizes)

    for name in sizes:
        if holds_private_key(content := (root / name).read_bytes()):
            selection.left_out[name] = "holds a private key"
        else:
            selection.files[name] = File(content, bool((root / name).stat().st_mode & stat.S_IXUSR))
    if not selection.files:
        raise UsageError(
            f"--workdir: {root} has no file to ship; .gitignore counts, also that of a repository around it"
        )
    shipped = {path for name in selection.files for path in (root / name, *(root / name).parents)}
    for name, target in links.items():
        if not target.is_relative_to(root):
            selection.left_out[name] = "a link that leads out of the folder"
        elif target in shipped:
            selection.links[name] = target.relative_to(root).as_posix()
        else:
            selection.left_out[name] = "a link to nothing that is shipped"
    return selection


def _walk(folder: Path, outer: IgnoreRules) -> Iterator[tuple[Path, os.stat_result, str | None]]:
    """Files and links, and whatever is left out with the reason. Links are not followed."""
    rules = outer.within(folder)
    for path in sorted(folder.iterdir()):
        found = path.lstat()
        reason = _why_left_out(path, found.st_mode, rules)
        if reason is None and stat.S_ISDIR(found.st_mode):
            yield from _walk(path, rules)
        else:
            yield path, found, reason


def _why_left_out(path: Path, mode: int, rules: IgnoreRules) -> str | None:
    is_folder = stat.S_ISDIR(mode)
    if is_named_as_credentials(path.name):
        return "may hold credentials"
    if path.name in (".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".DS_Store"):
        return "kept by a tool"
    if rules.ignores(path, is_folder=is_folder):
        return "in .gitignore"
    if not is_folder:
        return None if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else "not a regular file"
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "a virtual environment"
    if (path / STEP_LOG).exists() and ((path / RUN).exists() or (path / MODEL).exists()):
        return "a run's output"
    return None
