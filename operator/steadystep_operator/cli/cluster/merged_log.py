"""The logs of a job's pods as one, in the order of their times."""

import functools
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from queue import SimpleQueue
from threading import Thread

from steadystep_operator.api.model import timestamp
from steadystep_operator.api.status import JobPhase
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.gone_pods import GonePods, pods_made
from steadystep_operator.cli.cluster.log_lines import BY_TIME, Line, Moment, has_time, read_lines
from steadystep_operator.kube.objects.jobs import StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod

_SORTING_SECONDS = 0.25  # live lines that arrive within this are put in order
_LOOK_SECONDS = 1
_NOT_STARTED_OR_GONE = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)
_RECENT_LINES = 500  # of each pod, to find where its kept log goes on


class MergedLog:
    """A pod that is still there is read from its kubelet, and any other from what is kept of it."""

    def __init__(
        self, cluster: Cluster, job: StoredJob, warn: Callable[[str], None], unwanted: Iterable[str] = ()
    ) -> None:
        """What is kept of the `unwanted` pods is not fetched."""
        self.unread: set[str] = set()  # pods whose log failed
        self.outcome: JobPhase | None = None  # how the job ended, once it has been followed to there
        self._cluster = cluster
        self._job = job
        self._warn = functools.cache(warn)  # each text once
        self._container = job.job.spec.trainer_container().name if isinstance(job.job, TrainingJob) else None
        self._given: dict[str, Moment] = {}  # by pod, its latest line
        self._recent: dict[str, deque[Line]] = {}  # by pod that is not settled
        self._arrivals: SimpleQueue[Line] = SimpleQueue()
        self._readers: dict[str, Thread] = {}
        self._exhausted: set[str] = set()
        self._gone = GonePods(cluster, self._warn)
        self._whole: set[str] = set()  # pods whose kubelet has sent all that they printed
        self._vanished: set[str] = set()  # pods whose kubelet has dropped their log
        self._settled = set(unwanted)  # pods that are gone, and of which no more is to be had

    @property
    def is_partial(self) -> bool:
        return bool(self.unread) or self._gone.has_failed

    def so_far(self) -> Iterator[Line]:
        return self._so_far(set(self._whole), is_last=True)

    def follow(self) -> Iterator[Line]:
        """Until the job has finished, or is deleted."""
        yield from self._so_far(set(), is_last=self._job.is_over)
        if self._job.is_over:
            self.outcome = self._job.status.phase
            return
        while self._is_live():
            if (workers := self._workers()) is not None:
                # Before the last lines are given: a reader that has ended by now has none left for another to repeat.
                idle = [one for one in workers if one.name not in self._exhausted and not self._is_read(one.name)]
                gone, whole = {name for name in self._absent(workers) if not self._is_read(name)}, set(self._whole)
                yield from self._give_arrivals()
                for worker in idle:
                    self._start_reader(worker)
                yield from self._give(heapq.merge(*self._settle(gone, whole), key=BY_TIME))
            next_look = time.monotonic() + _LOOK_SECONDS
            while time.monotonic() < next_look:
                time.sleep(_SORTING_SECONDS)
                yield from self._give_arrivals()
        whole = set(self._whole)
        yield from self._give_arrivals()
        # And not what the readers have yet to bring: one on a dead node never ends.
        yield from self._so_far(whole, is_last=True)

    def _so_far(self, whole: set[str], *, is_last: bool) -> Iterator[Line]:
        workers = self._cluster.workers(self._job)
        if not (workers or self._given or pods_made(self._job)):
            self._warn(f"{self._job.ref.name} has no pods yet")
        # Each is opened first, since a pod may go at any moment.
        live = [_begun(self._read(worker, follow=False)) for worker in workers]
        gone = self._absent(workers)
        if is_last:
            gone |= {one.name for one in workers if one.name in self._vanished or one.name in self.unread}
        yield from self._give(heapq.merge(*self._settle(gone, whole), *live, key=BY_TIME))

    def _absent(self, workers: Iterable[WorkerPod]) -> set[str]:
        """The job was read before its pods, so none that it counts is still to come."""
        return pods_made(self._job) - {worker.name for worker in workers} - self._settled

    def _settle(self, gone: set[str], whole: set[str]) -> list[Iterator[Line]]:
        self._settled |= gone
        return self._gone.lines(self._job, gone - whole, {name: self._recent.pop(name, ()) for name in gone})

    def _is_live(self) -> bool:
        try:
            job = self._cluster.job(self._job.ref.name)
        except ClusterError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return False
            self._bear_with(error)
            return True
        if job.ref != self._job.ref:
            return False
        self._job, self.outcome = job, job.status.phase if job.is_over else None
        return not job.is_over

    def _workers(self) -> list[WorkerPod] | None:
        try:
            return self._cluster.workers(self._job)
        except ClusterError as error:
            self._bear_with(error)
            return None

    def _bear_with(self, error: ClusterError) -> None:
        if not error.is_transient:
            raise error
        self._warn_once(self._job.ref.name, f"{error}; trying again")

    def _is_read(self, pod: str) -> bool:
        return pod in self._readers and self._readers[pod].is_alive()

    def _start_reader(self, worker: WorkerPod) -> None:
        def read() -> None:
            try:
                for line in self._read(worker, follow=True):
                    self._arrivals.put(line)
            except ClusterError as error:
                self._warn_once(worker.name, str(error))
            if worker.termination and worker.name not in self.unread:
                self._exhausted.add(worker.name)

        self._readers[worker.name] = reader = Thread(target=read, daemon=True)
        reader.start()

    def _read(self, worker: WorkerPod, *, follow: bool) -> Iterator[Line]:
        pod, after = worker.name, self._given.get(worker.name)
        stream = self._cluster.log(pod, self._container, since=after and timestamp(after[0]), follow=follow)
        try:
            first = list(itertools.islice(stream, 1))
            if not all(map(has_time, first)):  # the kubelet's complaint that the container has been removed
                self._vanished.add(pod)
                return
            self._vanished.discard(pod)
            for line in read_lines(pod, itertools.chain(first, stream), after):
                self._whole.discard(pod)
                yield line
            self.unread.discard(pod)
            if follow or worker.termination:
                self._whole.add(pod)
        except ClusterError as error:
            has_started = worker.endpoint or worker.termination
            if error.is_transient:
                if has_started:
                    self._warn_once(pod, f"cannot read the log of {pod}: {error}")
            elif error.status not in _NOT_STARTED_OR_GONE:
                raise
            elif has_started or error.status == HTTPStatus.NOT_FOUND:
                self._vanished.add(pod)

    def _give_arrivals(self) -> Iterator[Line]:
        return self._give(sorted((self._arrivals.get() for _ in range(self._arrivals.qsize())), key=BY_TIME))

    def _give(self, lines: Iterable[Line]) -> Iterator[Line]:
        for line in lines:
            self._given[line.pod] = max(line.moment, self._given.get(line.pod, line.moment))
            if line.pod not in self._settled:
                self._recent.setdefault(line.pod, deque(maxlen=_RECENT_LINES)).append(line)
            yield line

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self.unread:
            self.unread.add(subject)
            self._warn(text)


def _begun(lines: Iterator[Line]) -> Iterator[Line]:
    return itertools.chain(list(itertools.islice(lines, 1)), lines)
