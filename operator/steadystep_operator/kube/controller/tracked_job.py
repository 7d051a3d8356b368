"""What the leader keeps in memory of an unfinished job, and how much it may write about it."""

from dataclasses import dataclass, field

from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.client.rate_limit import TokenBucket
from steadystep_operator.kube.controller.observer import Observer
from steadystep_operator.kube.manifests.budget import Budget
from steadystep_operator.kube.objects.jobs import Event
from steadystep_operator.kube.policy.decision import Decision
from steadystep_operator.kube.policy.events import events_between

_REPEAT_SECONDS = 300.0  # before the same warning is posted again
_PLACEHOLDER_RETRY_SECONDS = 10.0


@dataclass
class TrackedJob:
    observer: Observer
    status: JobStatus  # the newest, which may be ahead of the saved one in its progress
    saved_at: float = 0
    placeholders_due: float = 0  # after a refusal, none is made before this
    budget: Budget | None = None  # as last written
    writes: TokenBucket = field(default_factory=lambda: TokenBucket(burst=50, refill_seconds=0.5))
    _events: TokenBucket = field(default_factory=lambda: TokenBucket(burst=50, refill_seconds=10))
    # Apart from the operator's own events, which the workers' must not crowd out.
    _notices: TokenBucket = field(default_factory=lambda: TokenBucket(burst=16, refill_seconds=60))
    _warned: dict[Event, float] = field(default_factory=dict)

    def placeholder_refused(self, message: str, now: float) -> list[Event]:
        """Returns the event to post."""
        self.placeholders_due = now + _PLACEHOLDER_RETRY_SECONDS
        return self.unless_repeated(Event("PlaceholderRefused", message, warning=True), now)

    def unless_repeated(self, event: Event, now: float) -> list[Event]:
        if now - self._warned.get(event, 0) < _REPEAT_SECONDS or not self._events.spend(now):
            return []
        self._warned[event] = now
        return [event]

    def events_to_post(self, before: JobStatus, decision: Decision, now: float) -> list[Event]:
        self._warned = {event: at for event, at in self._warned.items() if now - at < _REPEAT_SECONDS}
        is_last = decision.status.phase in ("Succeeded", "Failed")
        own = [*decision.events, *events_between(before, decision.status)]
        events = [
            *(one for one in decision.notices if one not in (*self._warned, *own) and self._notices.spend(now)),
            *(one for one in own if is_last or (one not in self._warned and self._events.spend(now))),
        ]
        self._warned |= {event: now for event in events if event.warning}
        return events
