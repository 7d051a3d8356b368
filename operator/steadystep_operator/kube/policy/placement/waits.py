"""How long a pod that has not started is waited for, and what is said of it meanwhile. Pure."""

from dataclasses import replace

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.pods import WorkerPod

PATIENCE_SECONDS = 60  # before status tells of a pod that nothing has been said about
REFUSED_SECONDS = 5
SHORT_OF_ROOM_SECONDS = 15  # the scheduler may not have heard yet that another pod has gone
_NOMINATED_SECONDS = 600
_STUCK_SECONDS, _PULLING_SECONDS = 300, 3600
_SHORT_OF_ROOM = ("Insufficient ", "Too many pods", "free ports", "cannot allocate all claims", "resourceclaim")


def is_short_of_room(refusal: str) -> bool:
    return any(words in refusal for words in _SHORT_OF_ROOM)


def given_up_at(pod: WorkerPod) -> float | None:
    """When it is to be replaced, if it stays as it is."""
    if not pod.live or pod.endpoint or not pod.problem:
        return None
    if pod.unschedulable_since is not None:
        wait = SHORT_OF_ROOM_SECONDS if is_short_of_room(pod.problem.message) else REFUSED_SECONDS
        return pod.unschedulable_since + (_NOMINATED_SECONDS if pod.is_nominated else wait)
    if pod.problem.reason == Reason.UNSCHEDULABLE and pod.scheduler != WorkerPod.scheduler:
        return pod.created + PATIENCE_SECONDS  # or it would hold its room for ever
    if pod.problem.reason == Reason.CONTAINER_CREATING and pod.creating_since is not None:
        return pod.creating_since + (_STUCK_SECONDS if pod.complaint else _PULLING_SECONDS)
    return None


def overdue_at(pod: WorkerPod) -> float | None:
    """When it will have been silent for too long."""
    since = pod.creating_since if pod.is_bound else pod.created
    return since + PATIENCE_SECONDS if since is not None and pod.live and not pod.endpoint else None


def with_reason(pod: WorkerPod, complaint: str, now: float) -> WorkerPod:
    """`complaint` is the newest warning among its events."""
    if pod.problem or (due := overdue_at(pod)) is None or now < due:
        return pod
    if not pod.is_bound:
        return replace(pod, problem=Problem(Reason.UNSCHEDULABLE, f"the scheduler {pod.scheduler} has not answered"))
    message = f"its containers have not started on node {pod.node}: {complaint or 'an image may still be being pulled'}"
    return replace(pod, problem=Problem(Reason.CONTAINER_CREATING, message), complaint=complaint)
