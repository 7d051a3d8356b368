"""Names the files in which two versions of a job's code differ. Pure."""

import base64
import io
import tarfile
import zlib
from collections.abc import Iterable

from steadystep_operator.api.model import Json
from steadystep_operator.cli.submission.packing import some_of


def changed_files(before: Iterable[Json], after: Iterable[Json]) -> str:
    """Each is given as its ConfigMaps. Empty if that cannot be told."""
    try:
        old, new = _files(before), _files(after)
    except (tarfile.TarError, OSError, EOFError, zlib.error):
        return ""
    kinds = {
        "edited": {name for name in old.keys() & new.keys() if old[name] != new[name]},
        "added": new.keys() - old.keys(),
        "removed": old.keys() - new.keys(),
    }
    return "; ".join(f"{kind} {some_of(sorted(names))}" for kind, names in kinds.items() if names)


def _files(config_maps: Iterable[Json]) -> dict[str, object]:
    parts = sorted(part for one in config_maps for part in one.get("binaryData", {}).items())
    with tarfile.open(
        fileobj=io.BytesIO(b"".join(base64.b64decode(data) for _, data in parts)), encoding="utf-8"
    ) as tar:
        return {
            entry.name: (
                entry.mode,
                entry.linkname,
                entry.isfile() and (file := tar.extractfile(entry)) and file.read(),
            )
            for entry in tar
        }
