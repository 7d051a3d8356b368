"""What is left of the output of pods that no kubelet has any more: in the output folder, or else in status."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.stopping import stops_raised
from steadystep_operator.cli.base.terminal import last_state
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.job_output import NoRight, open_output
from steadystep_operator.cli.cluster.kept_logs import kept_parts, read_kept
from steadystep_operator.cli.cluster.log_lines import Line, after_given, without_given
from steadystep_operator.cli.runs.source import explained, missing_credentials
from steadystep_operator.kube.manifests.names import unique_name
from steadystep_operator.kube.manifests.pods import pod_name
from steadystep_operator.kube.objects.jobs import LastOutput, StoredJob

_ONLY_STATUS = "only the last lines of the newest are shown, from the job's status"


def pods_made(stored: StoredJob) -> set[str]:
    if not isinstance(job := stored.job, TrainingJob):
        return set()
    # Under Recreate a pod is counted before it is made, and is off the roster before it is removed.
    coming = stored.internal.roster.members if job.spec.recreates else ()
    return {pod_name(job, serial) for serial in range(stored.internal.next_serial)} - set(coming)


class GonePods:
    def __init__(self, cluster: Cluster, warn: Callable[[str], None]) -> None:
        self.has_failed = False  # to read what it has the right to
        self._cluster, self._warn = cluster, warn
        self._is_barred = False

    def lines(self, job: StoredJob, pods: Collection[str], given: Mapping[str, Sequence[Line]]) -> list[Iterator[Line]]:
        """`given` has the last lines of each pod that were shown while it was there."""
        if not pods:
            return []
        kept = {} if self._is_barred else self._kept(job, pods)
        return [
            *(after_given(lines, given.get(pod, ())) for pod, lines in kept.items()),
            *(
                without_given(_lines_of(last), given.get(last.pod, ()))
                for last in self._last_output(job)
                if last.pod in pods and last.pod not in kept
            ),
        ]

    def _kept(self, stored: StoredJob, pods: Collection[str]) -> dict[str, Iterator[Line]]:
        if not isinstance(job := stored.job, TrainingJob):
            return {}
        try:
            _check_readable(job)
            with stops_raised(), open_output(self._cluster, stored, self._warn) as source, explained(source):
                parts = [part for part in kept_parts(source) if part.replica.startswith(f"{unique_name(job)}-")]
                if not parts:
                    self._warn(f"{source.place} has no logs of the pods that are gone{_why_none_is_kept(stored, pods)}")
                return read_kept(source, [part for part in parts if part.replica in pods], self._warn)
        except UsageError as error:
            self._is_barred = isinstance(error, NoRight)
            self.has_failed |= not self._is_barred
            self._warn(f"of the pods that are gone, {_ONLY_STATUS}: {error}")
            return {}

    def _last_output(self, job: StoredJob) -> tuple[LastOutput, ...]:
        """Asks again, since a pod's lines are saved just before it is removed."""
        try:
            now = self._cluster.job(job.ref.name)
        except ClusterError:
            now = job
        return (now if now.ref == job.ref else job).internal.last_output


def _why_none_is_kept(stored: StoredJob, pods: Collection[str]) -> str:
    if any(last.pod in pods for last in stored.internal.last_output):
        return f", so {_ONLY_STATUS}"
    return ": they never started, printed nothing, or their image has steadystep 0.1.0"


def _check_readable(job: TrainingJob) -> None:
    checkpoint = job.spec.checkpoint
    if job.spec.recreates:
        raise NoRight("under Recreate no more is kept")
    if not checkpoint.outlives_pods:
        raise NoRight("without spec.checkpoint.claimName or uri, no more is kept")
    # Nobody has asked for the store here, so no time is spent on a search for this machine's cloud identity.
    if checkpoint.uri and (missing := missing_credentials(checkpoint.uri)):
        raise NoRight(f"{missing}. To try this machine's cloud identity, run `steadystep logs {checkpoint.uri}`")


def _lines_of(last: LastOutput) -> Iterator[Line]:
    moment = last.time // 1, int(last.time % 1 * 1e9)
    return (Line(moment, last.pod, last_state(text)) for text in last.text.removesuffix("\n").split("\n"))
