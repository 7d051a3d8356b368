"""Puts a job and its code on a cluster, with no more rights than the built-in edit role gives."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import API_VERSION, GROUP, KIND, PLURAL
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.job_summary import pending_edits
from steadystep_operator.cli.cluster.retrying import next_attempt, starting_point
from steadystep_operator.cli.submission import resubmission
from steadystep_operator.cli.submission.changes import changed_files
from steadystep_operator.cli.submission.manifests import Manifests, code_of, config_maps_of
from steadystep_operator.kube.manifests.pod_template import output_path, output_place
from steadystep_operator.kube.manifests.pods import pod_name
from steadystep_operator.kube.objects.jobs import StoredJob

EARLIER_CODE = f"{GROUP}/earlier-code"  # annotation of a job: what made its steps before the present code

_OPERATOR_SECONDS = 10
_POLL_SECONDS = 0.1
_PREAMBLE = re.compile(r'^.* is invalid: |Invalid value: ("object": )?')


class Delivery:
    def __init__(self, cluster: Cluster, manifests: Manifests, say: Callable[[str], None]) -> None:
        self._cluster, self._manifests, self._say = cluster, manifests, say
        self._name, self._spec = manifests.name, manifests.spec
        self._path = f"{PLURAL}/{self._name}"

    def carry_out(self, *, restart: bool) -> set[str]:
        """Returns the names of the pods that belong to an earlier attempt, or to earlier code."""
        self._cluster.check_installed()
        if not self._cluster.has(self._path):
            self._check_acceptable()
            self._create()
            return set()
        stored = self._cluster.job(self._name)
        if stored.deleting:
            raise UsageError(f"{self._name} is being deleted; submit it again once it has gone")
        if restart:
            course = resubmission.Course("replace", "--restart")
        else:
            course = resubmission.choose(stored, self._spec, self._refusal(stored), self._changed_files(stored))
        if course.action == "replace" or not isinstance(stored.job, TrainingJob):
            self._replace(stored, course.cause)
            return set()
        self._edit(stored, stored.job, course)
        earlier = (
            stored.internal.next_serial if stored.finished or course.changes_code else stored.internal.first_serial
        )
        return {pod_name(stored.job, serial) for serial in range(earlier)}

    def _check_acceptable(self) -> None:
        """Before anything is changed. The API server looks at whether a name is taken only after all else."""
        try:
            self._cluster.write("POST", PLURAL, self._manifests.job, dry=True)
        except ClusterError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    def _create(self) -> None:
        self._make_claims()
        # The job first, so that its code is never without an owner. Its pods wait for their volume.
        self._cluster.write("POST", PLURAL, self._manifests.job)
        uid = self._cluster.job(self._name).ref.uid
        try:
            self._store_code(uid)
        except (ClusterError, KeyboardInterrupt):
            with contextlib.suppress(ClusterError):
                self._delete(uid)
            raise
        self._say(f"Submitted {self._name} in the namespace {self._cluster.namespace}.")
        if folder := self._spec.checkpoint.path or self._spec.checkpoint.uri:
            self._say(f"If its output folder {folder} holds a run, it goes on with that, whichever code began it.")

    def _replace(self, stored: StoredJob, cause: str) -> None:
        resubmission.check_output_is_free(stored, self._spec)
        self._check_acceptable()
        self._delete(stored.ref.uid)
        self._say(f"A new run takes the place of {self._name}, which was {stored.status.phase or 'Pending'}: {cause}.")
        earlier = stored.job
        if (
            isinstance(earlier, TrainingJob)
            and earlier.spec.checkpoint.outlives_pods
            and resubmission.has_steps(stored)
        ):
            self._say(f"The earlier run's output stays in {output_place(earlier)}.")
            if earlier.spec.checkpoint.claim_name == self._spec.checkpoint.claim_name is not None:
                job = f"{self._name} DIR -n {self._cluster.namespace}"
                self._say(f"To copy it: steadystep fetch {job} --path {output_path(earlier)}")
        self._create()

    def _edit(self, stored: StoredJob, job: TrainingJob, course: resubmission.Course) -> None:
        edited = TrainingJobSpec.model_validate(resubmission.with_size_kept(job.spec, self._manifests.job["spec"]))
        patch, fields = self._patch(stored, job), list(resubmission.edited_fields(job.spec, edited))
        earlier = code_of(job.spec) or "of the image"
        if course.action == "retry":
            patch["spec"]["attempt"] = max(next_attempt(stored, job.spec), self._spec.attempt or 1)
        if course.changes_code:
            patch["metadata"].setdefault("annotations", {})[EARLIER_CODE] = _history(stored, job, earlier)
        self._make_claims()
        self._store_code(stored.ref.uid)
        self._cluster.write("PATCH", self._path, patch)

        if fields:
            self._say(f"Edited {self._name}: {', '.join(fields)}.")
        if course.action == "retry":
            where = starting_point(job.spec, stored.status)
            self._say(f"Retrying {self._name}, as attempt {patch['spec']['attempt']}. {where}")
        if course.changes_code:
            self._say(
                f"This run now mixes two versions: its steps so far are of the code {earlier} and its template as it "
                f"was, and {course.cause}. For a run of one version, submit with --restart."
            )
        for line in resubmission.how_to_resume(stored, job.spec, self._spec):
            self._say(line)
        for line in self._outcome(is_unchanged=course.action == "edit" and not fields):
            self._say(line)

    def _outcome(self, *, is_unchanged: bool) -> Iterator[str]:
        """Only the operator can tell which edits have to wait."""
        deadline = time.monotonic() + _OPERATOR_SECONDS
        while (now := self._cluster.job(self._name)).status.observed_generation != now.generation:
            if is_unchanged or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        if now.is_over and now.status.phase == "Succeeded":
            yield f"{self._name} has succeeded already, with this code. To run it again, submit with --restart."
        elif is_unchanged:
            yield f"{self._name} is {now.status.phase or 'Pending'} already, with this code and this spec."
        yield from filter(None, pending_edits(now))

    def _patch(self, stored: StoredJob, job: TrainingJob) -> Json:
        """The uid keeps it off a namesake. `attempt` counts on, whatever the file says."""
        old = job.spec.model_dump(exclude_unset=True) | {"replicas": job.spec.replicas}
        new = resubmission.with_size_kept(job.spec, self._manifests.job["spec"])
        spec = {key: value for key, value in resubmission.merge_patch(old, new).items() if key != "attempt"}
        given = self._manifests.job["metadata"]
        metadata = {key: dict(given[key]) for key in ("labels", "annotations") if key in given}
        return {"metadata": {"uid": stored.ref.uid, **metadata}, "spec": spec}

    def _refusal(self, stored: StoredJob) -> str | None:
        try:
            if isinstance(stored.job, TrainingJob):
                self._cluster.write("PATCH", self._path, self._patch(stored, stored.job), dry=True)
        except ClusterError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            return _PREAMBLE.sub("", str(error))
        return None

    def _changed_files(self, stored: StoredJob) -> str:
        if not isinstance(stored.job, TrainingJob) or code_of(stored.job.spec) in (None, code_of(self._spec)):
            return ""
        try:
            before = [self._cluster.read(f"configmaps/{name}") for name in config_maps_of(stored.job.spec)]
        except ClusterError:
            return ""
        return changed_files(before, self._manifests.code)

    def _make_claims(self) -> None:
        for claim in self._manifests.claims:
            if self._made("persistentvolumeclaims", claim):
                self._say(f"Created the claim {claim['metadata']['name']}. It outlives the job.")
            else:
                self._say(f"The claim {claim['metadata']['name']} exists, and is left as it is.")

    def _store_code(self, uid: str) -> None:
        owners = {"ownerReferences": [{"apiVersion": API_VERSION, "kind": KIND, "name": self._name, "uid": uid}]}
        for config_map in self._manifests.code:
            owned = config_map | {"metadata": config_map["metadata"] | owners}
            # One of that name is of an earlier job with this code, and the garbage collector may be removing it.
            while not self._made("configmaps", owned):
                try:
                    self._cluster.write("PATCH", f"configmaps/{owned['metadata']['name']}", owned)
                    break
                except ClusterError as error:
                    if error.status != HTTPStatus.NOT_FOUND:
                        raise

    def _made(self, plural: str, body: Json) -> bool:
        """It looks first, since a quota that is used up refuses even what exists."""
        if self._cluster.has(f"{plural}/{body['metadata']['name']}"):
            return False
        self._cluster.write("POST", plural, body)
        return True

    def _delete(self, uid: str) -> None:
        self._cluster.write("DELETE", self._path, {"preconditions": {"uid": uid}, "propagationPolicy": "Background"})


def _history(stored: StoredJob, job: TrainingJob, code: str) -> str:
    before = (job.metadata.model_extra or {}).get("annotations", {}).get(EARLIER_CODE)
    step = stored.status.last_checkpoint
    return ", ".join(filter(None, (before, f"{code} up to step {step}" if step is not None else code)))
