"""The logs of a job's pods as one, in the order of their times."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from operator import attrgetter
from queue import SimpleQueue
from threading import Thread

from steadystep_operator.api.model import timestamp
from steadystep_operator.api.status import JobPhase
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.log_lines import Line, Moment, read_lines
from steadystep_operator.kube.objects.jobs import StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod

_SORTING_SECONDS = 0.25  # live lines that arrive within this are put in order
_LOOK_SECONDS = 1
_NOT_STARTED_OR_GONE = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)
_BY_TIME = attrgetter("moment")


class MergedLog:
    def __init__(self, cluster: Cluster, job: StoredJob, warn: Callable[[str], None]) -> None:
        self.unread: set[str] = set()  # pods whose log failed
        self.outcome: JobPhase | None = None  # how the job ended, once it has been followed to there
        self._cluster = cluster
        self._job = job
        self._warn = warn
        self._container = job.job.spec.trainer_container().name if isinstance(job.job, TrainingJob) else None
        self._given: dict[str, Moment] = {}  # by pod, its latest line
        self._arrivals: SimpleQueue[Line] = SimpleQueue()
        self._readers: dict[str, Thread] = {}
        self._exhausted: set[str] = set()

    def so_far(self) -> Iterator[Line]:
        workers = self._cluster.workers(self._job)
        if not workers and not self._given:
            self._warn(f"{self._job.ref.name} has no pods now, and a pod's log goes with it")
        yield from self._give(heapq.merge(*(self._read(one.name, follow=False) for one in workers), key=_BY_TIME))

    def follow(self) -> Iterator[Line]:
        """Until the job has finished, or is deleted."""
        yield from self.so_far()
        if self._job.is_over:
            self.outcome = self._job.status.phase
            return
        while (workers := self._workers_while_live()) is not None:
            # Before the last lines are given: a reader that has ended by now has none left for a new one to repeat.
            idle = [one for one in workers if one.name not in self._exhausted and not self._is_read(one.name)]
            yield from self._give_arrivals()
            for worker in idle:
                self._start_reader(worker)
            next_look = time.monotonic() + _LOOK_SECONDS
            while time.monotonic() < next_look:
                time.sleep(_SORTING_SECONDS)
                yield from self._give_arrivals()
        yield from self._give_arrivals()
        yield from self.so_far()  # and not what the readers have yet to bring: one on a dead node never ends

    def _workers_while_live(self) -> list[WorkerPod] | None:
        try:
            job = self._cluster.job(self._job.ref.name)
            if job.ref != self._job.ref:
                return None
            if job.is_over:
                self.outcome = job.status.phase
                return None
            return self._cluster.workers(job)
        except ClusterError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            if not error.is_transient:
                raise
            self._warn_once(self._job.ref.name, f"{error}; trying again")
            return []

    def _is_read(self, pod: str) -> bool:
        return pod in self._readers and self._readers[pod].is_alive()

    def _start_reader(self, worker: WorkerPod) -> None:
        def read() -> None:
            try:
                for line in self._read(worker.name, follow=True):
                    self._arrivals.put(line)
            except ClusterError as error:
                self._warn_once(worker.name, str(error))
            if worker.termination and worker.name not in self.unread:
                self._exhausted.add(worker.name)

        self._readers[worker.name] = reader = Thread(target=read, daemon=True)
        reader.start()

    def _read(self, pod: str, *, follow: bool) -> Iterator[Line]:
        after = self._given.get(pod)
        stream = self._cluster.log(pod, self._container, since=after and timestamp(after[0]), follow=follow)
        try:
            yield from read_lines(pod, stream, after)
            self.unread.discard(pod)
        except ClusterError as error:
            if error.is_transient:
                self._warn_once(pod, f"cannot read the log of {pod}: {error}")
            elif error.status not in _NOT_STARTED_OR_GONE:
                raise

    def _give_arrivals(self) -> Iterator[Line]:
        return self._give(sorted((self._arrivals.get() for _ in range(self._arrivals.qsize())), key=_BY_TIME))

    def _give(self, lines: Iterable[Line]) -> Iterator[Line]:
        for line in lines:
            self._given[line.pod] = max(line.moment, self._given.get(line.pod, line.moment))
            yield line

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self.unread:
            self.unread.add(subject)
            self._warn(text)
