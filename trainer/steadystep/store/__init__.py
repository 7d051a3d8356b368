"""Where a run is kept: a folder, or a prefix in an object store. Needs no torch."""

from steadystep.store.folders import list_checkpoints, open_step_log, rename
from steadystep.store.locations import Location, create_file, job_output, locate
from steadystep.store.objects import ObjectPath

__all__ = [
    "Location",
    "ObjectPath",
    "create_file",
    "job_output",
    "list_checkpoints",
    "locate",
    "open_step_log",
    "rename",
]
