"""The events that a change of status calls for. Pure."""

from collections.abc import Iterator

from steadystep_operator.api.reasons import Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.objects.jobs import Event
from steadystep_operator.kube.policy.progress import storage_problem
from steadystep_operator.kube.policy.status import NO_CLAIM

# The first two by the workers. The last below, even while a graver reason hides it.
_TOLD_ELSEWHERE = (Reason.STEP_OVERDUE, Reason.CANNOT_CONNECT, Reason.JOINER_TURNED_AWAY)


def events_between(old: JobStatus, new: JobStatus) -> Iterator[Event]:
    if old.phase is None and any(one.reason == NO_CLAIM.reason for one in new.conditions):
        yield Event(NO_CLAIM.reason, NO_CLAIM.message, warning=True)
    if old.phase == "Failed" and new.phase != old.phase:
        yield Event("Retried", f"going on after the failure at step {old.step or 0}, with a fresh count of retries")
    if old.step and old.accepted_duration not in (None, new.accepted_duration):
        yield Event("Extended", f"from {old.accepted_duration} to {new.accepted_duration}")
    known = max((resize.generation for resize in old.resizes), default=0)
    for resize in new.resizes:
        if resize.generation > known:
            when = "" if resize.after_step is None else f" after step {resize.after_step}"
            yield Event(
                "Resized",
                f"from {resize.from_world_size} to {resize.to_world_size} workers{when} "
                f"({resize.cause}), with a pause of {resize.pause_seconds:.2f} s",
            )
    if new.phase != old.phase and new.phase == "Succeeded":
        yield Event("Succeeded", new.message or "")
    elif new.reason and new.reason not in _TOLD_ELSEWHERE and (new.reason, new.failures) != (old.reason, old.failures):
        yield Event(new.reason, new.message or "", warning=True)
    yield from _findings_of_checks(old, new)
    before, after = storage_problem(old), storage_problem(new)
    if after and after.reason not in (new.reason, before and before.reason):
        yield Event(after.reason, after.message, warning=True)
    elif before and not after:
        yield Event("StorageRecovered", "the output can be written again")
    if new.replicas and not old.replicas:
        yield Event("Started", f"training on {new.world_size} workers")
    if new.phase != old.phase and new.phase == "Suspended":
        yield Event("Suspended", f"paused after step {new.step or 0}")


def _findings_of_checks(old: JobStatus, new: JobStatus) -> Iterator[Event]:
    before, after = old.condition("Allocated"), new.condition("Allocated")
    if after and after.reason == Reason.JOINER_TURNED_AWAY and not (before and before.reason == after.reason):
        yield Event(after.reason, after.message, warning=True)
    if (faulty := new.condition(Reason.FAULTY_NODE)) and faulty != old.condition(Reason.FAULTY_NODE):
        yield Event(faulty.reason, faulty.message, warning=True)
