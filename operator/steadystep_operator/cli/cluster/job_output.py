"""Finds a way to a job's output folder, with no more rights than the built-in edit role gives."""

import contextlib
import io
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from steadystep.store import locate
from steadystep_operator.api.reasons import Problem
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.pod_command import PodCommand
from steadystep_operator.cli.cluster.reader import reader
from steadystep_operator.cli.cluster.reader_manifests import CONTAINER, PYTHON
from steadystep_operator.cli.cluster.served_folder import Connection, ServedFolder
from steadystep_operator.cli.runs.source import DirectSource, Source
from steadystep_operator.kube.manifests.pod_template import OUTPUT_MOUNT, output_path
from steadystep_operator.kube.objects.jobs import StoredJob

_WORKERS_TRIED = 2  # in a row. Those of a script that keeps crashing do not last


class NoRight(UsageError):
    """The user may look at the job, but has no way to what is wanted of its output."""


@contextlib.contextmanager
def open_output(
    cluster: Cluster, stored: StoredJob, say: Callable[[str], None], other: PurePosixPath | None = None
) -> Iterator[Source]:
    """`other` is a folder on the job's claim, to read in place of its own."""
    name, job = stored.ref.name, stored.job
    if isinstance(job, Problem):
        raise UsageError(f"{name} cannot be read: {job.message}")
    if other and not job.spec.checkpoint.claim_name:
        raise UsageError(f"--path: {name} has no claim. A run in a bucket is fetched by its URI")
    if uri := job.spec.checkpoint.uri:
        yield DirectSource(locate(uri, "spec.checkpoint.uri"))
        return
    if (claim := job.spec.checkpoint.claim_name) is None:
        raise UsageError(
            f"{name} has neither spec.checkpoint.claimName nor uri, so its output is not kept: it goes with its pods. "
            "Give the job storage, and create it again"
        )
    path = str(other or output_path(job))
    place = f"{path} on the claim {cluster.namespace}/{claim}"
    with contextlib.ExitStack() as readers:
        way = _WayToClaim(cluster, stored, path, claim, say, readers)
        with contextlib.closing(ServedFolder(place, way.connect)) as folder:
            yield folder


class _WayToClaim:
    """Through one of the job's pods, which has the claim mounted whatever its access mode, or else through a reader."""

    def __init__(
        self,
        cluster: Cluster,
        stored: StoredJob,
        path: str,
        claim: str,
        say: Callable[[str], None],
        readers: contextlib.ExitStack,
    ) -> None:
        self._cluster, self._stored, self._path, self._claim, self._say = cluster, stored, path, claim, say
        self._readers = readers
        self._tried: set[str] = set()

    @contextlib.contextmanager
    def connect(self) -> Iterator[Connection]:
        program = Path(__file__).with_name("in_pod.py").read_text()
        folder = str(PurePosixPath(OUTPUT_MOUNT, self._path))
        try:
            command = PodCommand(self._cluster.execute(*self._container(), [*PYTHON, program, folder]))
        except ClusterError as error:
            if error.status == HTTPStatus.FORBIDDEN and " cannot " in str(error):
                raise NoRight(f"reading the claim {self._claim} needs the built-in edit role: {error}") from None
            if error.is_transient:
                raise ConnectionError(str(error)) from None
            raise
        with io.BufferedReader(command) as answers:
            yield Connection(command.send, answers)

    def _container(self) -> tuple[str, str]:
        template = self._stored.internal.template
        if template is None:
            raise UsageError(f"{self._stored.ref.name} has not started, so it has no output yet")
        self._readers.close()
        running = [one.name for one in self._cluster.workers(self._stored) if one.live and one.endpoint]
        if len(self._tried) < _WORKERS_TRIED and (untried := [name for name in running if name not in self._tried]):
            self._tried.add(untried[0])
            return untried[0], template.spec["containers"][template.trainer]["name"]
        pod = reader(self._cluster, self._stored.ref.name, template, self._claim, self._say)
        return self._readers.enter_context(pod), CONTAINER
