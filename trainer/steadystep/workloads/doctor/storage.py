"""Whether two probes see one folder, and whether a rename in it is all or nothing, as a checkpoint's must be."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from steadystep.contract.doctor import Finding
from steadystep.workloads.doctor.peer import Peer

_VISIBLE_SECONDS = 5
_RENAMES, _FILES, _CONTENT = 10, 4, bytes(range(256)) * 256
_SHARE_IT = (
    "Use a claim whose files all nodes see, such as a ReadWriteMany volume on NFS. A hostPath or local volume is "
    "another folder on each node."
)
_LET_WRITE = "Free space on the volume, or let the workers' user write to it. In the bundled image that is uid 65532."
_USE_A_FILE_SYSTEM = (
    "Checkpoints are published by renaming, so use a real file system, such as NFS, Lustre or CephFS. Object storage "
    "that is mounted as one will not do."
)


def check_storage(folder: Path, peer: Peer, *, is_writer: bool) -> Iterator[Finding]:
    """Both probes call it."""
    name = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (unique := uuid.uuid4().hex)).write_bytes(_CONTENT)
        name = unique
    except OSError as error:
        message = f"{folder} cannot be written: {error.strerror}"
        yield Finding(check="storage", status="failed", message=message, advice=_LET_WRITE)
    if None in (other := peer.exchange(name), name):
        return
    sees = _appears(folder / other)
    if peer.exchange(sees) and sees:
        yield Finding(check="storage", status="ok", message="shared: each side reads what the other writes")
    else:
        message = f"not shared: a file that one side wrote did not appear on the other in {_VISIBLE_SECONDS} s"
        yield Finding(check="storage", status="failed", message=message, advice=_SHARE_IT)

    own = _rename(folder) if is_writer else _watch(folder, peer)
    if problem := peer.exchange(own) or own:
        yield Finding(check="renames", status="failed", message=problem, advice=_USE_A_FILE_SYSTEM)
    else:
        yield Finding(check="renames", status="ok", message="atomic: no file or folder was seen in part")


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if file.read_bytes() == _CONTENT:
                return True
        time.sleep(0.1)
    return False


def _rename(folder: Path) -> str | None:
    """As a job does: a folder to a new name, and a file over an older one."""
    try:
        for number in range(_RENAMES):
            (draft := folder / f"draft-{number}").mkdir()
            for index in range(_FILES + 1):
                (draft / str(index)).write_bytes(_CONTENT)
            (draft / str(_FILES)).replace(folder / "file")
            draft.replace(folder / f"folder-{number}")
    except OSError as error:
        return f"a rename failed: {error.strerror}"
    return None


def _watch(folder: Path, peer: Peer) -> str | None:
    while True:
        is_last_look = peer.is_waiting()
        with contextlib.suppress(OSError):  # not there yet; or NFS has dropped the file that was replaced
            if any(len(list(one.iterdir())) < _FILES for one in folder.glob("folder-*")):
                return "not atomic: a folder that was renamed appeared with only some of its files"
            if (folder / "file").read_bytes() != _CONTENT:
                return "not atomic: a file that was renamed appeared with only some of its bytes"
        if is_last_look:
            return None
