"""What one job needs to know that no watch tells: its volumes, its claims, and what admission does to its pods."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

from steadystep_operator.api.model import Json
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.manifests.defaults import group_choices, with_requests
from steadystep_operator.kube.manifests.pod_template import wanted_claims
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.manifests.workloads import PRIORITY_LABEL
from steadystep_operator.kube.objects.devices import devices_asked
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.resources import pod_needs
from steadystep_operator.kube.objects.volumes import VolumeClaim, claim_names, read_volume_claim
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.strategies import strategy_of

_FRESH_SECONDS = 600  # of a good answer, while the job lacks pods
_LONGEST_RETRY_SECONDS = 60
_DOUBT_SECONDS = 5
_UNUSED_SERIAL = 999_999
_FOR_PLACEMENT = ("affinity", "nodeName", "nodeSelector", "tolerations", "topologySpreadConstraints", "schedulerName")
_FOR_ROOM = ("resources", "overhead", "hostNetwork", "resourceClaims", "priorityClassName", "activeDeadlineSeconds")

Key = tuple[str, str]  # a plural, and a name


@dataclass(frozen=True)
class DryRun:
    """The API server's answer to a pod that is not made."""

    source: ResolvedTemplate
    generation: int
    template: ResolvedTemplate  # with the defaults that the cluster takes
    admitted: Json | None = None  # None also if a quota is full, which hides the rest of the answer
    refusal: Problem | None = None


@dataclass(frozen=True)
class _Answer:
    value: Any
    time: float
    wait: float  # until it is asked for again


class Lookups:
    def __init__(self, gateway: Gateway, options: OperatorOptions, clock: Callable[[], float]) -> None:
        self._gateway, self._options, self._clock = gateway, options, clock
        self._answers: dict[Key, _Answer] = {}
        self._has_just_asked = False
        self.can_probe = True

    def value(self, plural: str, name: str = "") -> Any:
        return answer.value if (answer := self._answers.get((plural, name))) else None

    def has(self, plural: str, name: str) -> bool:
        return (plural, name) in self._answers

    def claims(self, job: TrainingJob) -> dict[str, Mapping[str, int]]:
        found = ((name, self.value("resourceclaimtemplates", name)) for name in wanted_claims(job))
        return {name: devices_asked(body["spec"]["spec"]) for name, body in found if body}

    def volumes(self, template: ResolvedTemplate | None) -> list[VolumeClaim]:
        names = claim_names(template.spec) if template else ()
        return [claim for name in names if (claim := self.value("persistentvolumeclaims", name))]

    def dry_run(self, template: ResolvedTemplate | None) -> DryRun | None:
        found: DryRun | None = self.value("pods")
        return found if found and found.source == template else None

    def forget_dry_run(self) -> None:
        self._answers.pop(("pods", ""), None)

    def doubts_dry_run(self) -> bool:
        """Before pods are made: if a full quota hid the answer then, it is asked for again first."""
        answer = self._answers.get(("pods", ""))
        if doubts := bool(answer and answer.value.admitted is None and self._clock() > answer.time + _DOUBT_SECONDS):
            self.forget_dry_run()
        return doubts

    async def refresh(self, seen: Observation) -> bool:
        """Whether it has asked for anything, so that the observation is out of date."""
        before = self.value("pods")
        if before and (
            before.source != seen.internal.template
            or (before.refusal and before.generation != seen.job.metadata.generation)
        ):
            self.forget_dry_run()
        # Twice in a row only what is new, or a slow server would keep the job asking.
        now, wanted = 0 if self._has_just_asked else seen.now, dict(self._questions(seen))
        due = [
            key
            for key in wanted
            if key not in self._answers or now >= self._answers[key].time + self._answers[key].wait
        ]
        for key in due:
            earlier, (value, is_settled) = self._answers.get(key), await wanted[key]()
            wait = _FRESH_SECONDS if is_settled else self._options.timeouts.recheck
            if not is_settled and key[0] in ("pods", "events"):
                wait = min(
                    2 * (earlier.wait if earlier and earlier.wait < _FRESH_SECONDS else wait), _LONGEST_RETRY_SECONDS
                )
            self._answers[key] = _Answer(value, self._clock(), wait)
        self._answers = {key: answer for key, answer in self._answers.items() if key[0] != "events" or key in wanted}
        self._has_just_asked = bool(due)
        return bool(due)

    def _questions(self, seen: Observation) -> Iterator[tuple[Key, Callable[[], Awaitable[tuple[Any, bool]]]]]:
        job, template, namespace = seen.job, seen.internal.template, seen.job.metadata.namespace
        objects = [("resourceclaimtemplates", namespace, name) for name in wanted_claims(job)]
        if seen.admission and (name := (job.metadata.labels or {}).get(PRIORITY_LABEL)):
            objects.append(("workloadpriorityclasses", "", name))
        if seen.admission and seen.admission.next:
            objects += [("resourceflavors", "", name) for name in seen.admission.next.flavors]
        for plural, scope, name in objects:
            if seen.lacks_pods or not self.has(plural, name):
                yield (plural, name), partial(self._object, plural, scope, name)
        for name in claim_names(template.spec) if template and seen.group.wanted else ():
            known: VolumeClaim | None = self.value("persistentvolumeclaims", name)
            if seen.lacks_pods or not (known and known.bound):
                yield ("persistentvolumeclaims", name), partial(self._volume_claim, namespace, name)
        if template and seen.lacks_pods and seen.group.wanted:
            yield ("pods", ""), partial(self._try_pod, seen, template)
        for pod in seen.group.pods.values():
            if pod.live and pod.problem and pod.problem.reason == Reason.CONTAINER_CREATING:
                yield ("events", pod.uid), partial(self._complaint, namespace, pod.uid)

    async def _object(self, plural: str, namespace: str, name: str) -> tuple[Json | None, bool]:
        body = await self._gateway.get(plural, namespace, name)
        return body, body is not None

    async def _volume_claim(self, namespace: str, name: str) -> tuple[VolumeClaim, bool]:
        body, volume = await self._gateway.get("persistentvolumeclaims", namespace, name), None
        if body and (volume_name := body["spec"].get("volumeName")):
            volume = await _if_allowed(self._gateway.get("persistentvolumes", None, volume_name))
        return (claim := read_volume_claim(name, body, volume)), claim.bound

    async def _complaint(self, namespace: str, uid: str) -> tuple[str, bool]:
        events = await _if_allowed(self._gateway.warnings_about(namespace, uid)) or ()
        own = [event for event in events if event.get("reason") != "FailedScheduling"]
        newest: Json = max(own, key=lambda event: event.get("lastTimestamp") or "", default={})
        return newest.get("message", "")[:1000], False

    async def _try_pod(self, seen: Observation, source: ResolvedTemplate) -> tuple[DryRun, bool]:
        job, self.can_probe = seen.job, True
        is_bundled = source.spec["containers"][source.trainer]["image"] == self._options.trainer_image

        async def attempt(template: ResolvedTemplate) -> DryRun:
            pod = strategy_of(job.spec).pod(job, template, 0, Launch(_UNUSED_SERIAL, "", _some_size(seen), 0))
            try:
                admitted = await self._gateway.create("pods", pod, dry_run=True)
            except ApiError as error:
                if not error.is_refusal:
                    raise
                refusal = None if "exceeded quota" in str(error) else Problem(Reason.POD_REFUSED, str(error))
                return DryRun(source, job.metadata.generation, template, refusal=refusal)
            return DryRun(source, job.metadata.generation, template, _for_scheduling(admitted["spec"]))

        for choice in group_choices(job, source):
            if not (found := await attempt(choice)).refusal:
                break
        if is_bundled and found.admitted and not pod_needs(found.admitted).keys() & {"cpu", "memory"}:
            found = other if (other := await attempt(with_requests(job, found.template))).admitted else found
        return found, found.refusal is None


def _some_size(seen: Observation) -> int:
    spec = seen.job.spec
    return min(strategy_of(spec).sizes(spec, spec.min_replicas) or [spec.min_replicas])


def _for_scheduling(spec: Json) -> Json:
    """A thousand waiting jobs keep one each."""
    kept = {name: spec[name] for name in (*_FOR_PLACEMENT, *_FOR_ROOM, "schedulingGates") if name in spec}
    for kind in ("containers", "initContainers"):
        parts = ("resources", "ports", "restartPolicy")
        kept[kind] = [{name: one[name] for name in parts if name in one} for one in spec.get(kind, ())]
    return kept | {"volumes": [volume for volume in spec.get("volumes", ()) if "ephemeral" in volume]}


async def _if_allowed(request: Awaitable[Any]) -> Any:
    """None under the roles of an earlier chart."""
    try:
        return await request
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None
