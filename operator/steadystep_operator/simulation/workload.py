"""The jobs to replay."""

from dataclasses import dataclass
from pathlib import Path

from steadystep_operator.simulation.applications import Application
from steadystep_operator.simulation.tables import TableError, read_table

_LATEST = 1e10


@dataclass(frozen=True)
class Submission:
    """One row of a workload."""

    name: str
    time: float
    application: Application
    gpus: int  # and the batch: what a user would fix, if the scheduler did not choose
    batch: int


def read_workload(path: Path, profiles: Path, most_gpus: int | None = None) -> list[Submission]:
    """In order of arrival. A job that would fix more than `most_gpus` is refused."""
    rows = read_table(path, ("name", "time", "application", "num_replicas", "batch_size"))
    try:
        folders = {folder.name: folder for folder in sorted(profiles.iterdir()) if folder.is_dir()}
    except OSError as error:
        raise TableError(f"{profiles}: {error.strerror}") from None
    applications: dict[str, Application] = {}
    jobs: dict[str, Submission] = {}
    for row in rows:
        name, kind, gpus = row.text("name"), row.text("application"), row.count("num_replicas")
        if name in jobs:
            raise row.mistake("name", f"an earlier job is named {name!r} too")
        if kind not in folders:
            raise row.mistake(
                "application", f"{profiles} has no folder {kind!r}; it has {', '.join(folders) or 'none'}"
            )
        if most_gpus is not None and gpus > most_gpus:
            raise row.mistake("num_replicas", f"the job would never start: it needs {gpus} GPUs of {most_gpus}")
        if kind not in applications:
            applications[kind] = Application(folders[kind])
        jobs[name] = Submission(name, row.number("time", 0, _LATEST), applications[kind], gpus, row.count("batch_size"))
    return sorted(jobs.values(), key=lambda job: job.time)
