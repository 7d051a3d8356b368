"""Every reason that a job's status can give, and what to do about it.

To add one, give it a line in `Reason`, and the same advice in docs/troubleshooting.md. Then return it in a `Problem`
from `_problem` in kube/policy/status.py, which lists what can hold a job back, the gravest first.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

_MEND_AND_RESUME = (
    "Mend the error above; `steadystep logs JOB` has more. Then `steadystep retry JOB` goes on from the last "
    "checkpoint, with any edits of the template."
)
_FREE_SPACE = (
    "Free space on the claim, enlarge it, or let the pods' user write to it; for a bucket, check the endpoint and the "
    "keys. Until then, losing every worker loses all steps since the last checkpoint."
)
_LOSE_FEWER = (
    "Nothing: the lost steps are done again. To lose fewer next time, lower `checkpoint.everySteps` or "
    "`checkpoint.everyMinutes`. A job with neither a claim nor `checkpoint.uri` loses them all."
)
_CHECK_IMAGE = "Check the image's name and tag, and the template's `imagePullSecrets` and `imagePullPolicy`."


class Reason(StrEnum):
    """The word that a status shows, and the advice of `steadystep status`. JOB is the job's name and namespace."""

    advice: str

    def __new__(cls, word: str, advice: str = "") -> Self:
        reason = str.__new__(cls, word)
        reason._value_, reason.advice = word, advice
        return reason

    # The two that no operator writes: for a job with no status at all, and for one whose status has grown old.
    UNSEEN = (
        "Unseen",
        "Ask the cluster's administrator whether the operator runs, and whether its `namespaces` has this one.",
    )
    OPERATOR_AWAY = (
        "OperatorAway",
        "Ask the cluster's administrator whether the operator runs. Pods that train go on without it, as `steadystep "
        "logs JOB` shows, but none is made or replaced, and edits wait.",
    )
    UNREADABLE_STATUS = (
        "UnreadableStatus",
        "Have the operator upgraded to the release that last ran this job. If its status was edited, create the job "
        "again: with `checkpoint.path` set to its output folder, it resumes.",
    )
    INSUFFICIENT_CAPACITY = (
        "InsufficientCapacity",
        "If the message says that the cluster is too small, add nodes, lower `minReplicas`, or create the job again "
        "with a lower `gpusPerReplica`. Otherwise wait for room, or ask for less: lower `minReplicas`, or loosen the "
        "template's requests, selectors and `placement.within`. If the message names a quota, have it raised.",
    )
    PREEMPTED = (
        "Preempted",
        "Wait: the job grows back by itself when there is room. To keep its GPUs, give its template a higher "
        "`priorityClassName`.",
    )
    AWAITING_ROOM = (
        "AwaitingRoom",
        "Wait while other pods finish their step and leave. If it lasts beyond their grace period, look for pods that "
        "are stuck in Terminating.",
    )
    PRIORITY_CLASS_NOT_FOUND = (
        "PriorityClassNotFound",
        "Correct the template's `priorityClassName`, or have that PriorityClass created.",
    )
    UNKNOWN_TOPOLOGY_KEY = (
        "UnknownTopologyKey",
        "Set `placement.within` to one of the operator's topology keys, or remove it.",
    )
    INVALID_COMMAND = (
        "InvalidCommand",
        "Give the trainer container the `command` that one worker runs, such as `[python, train.py]`, with no "
        "launcher in front of it.",
    )
    INVALID_TEMPLATE = ("InvalidTemplate", "Correct the field that the message names, with `kubectl edit tj JOB`.")
    INVALID_SPEC = (
        "InvalidSpec",
        "Correct the job file until `steadystep plan` accepts it. Then create the job again.",
    )
    NO_IMAGE = ("NoImage", "Name an `image` in the template, or have the chart's `trainer.image` set.")
    POD_REFUSED = (
        "PodRefused",
        "Change the template to meet the rule that the message names: usually Pod Security, a quota or a webhook. If "
        "a webhook cannot be reached, tell the cluster's administrator. The operator keeps trying.",
    )
    NETWORK_POLICY_REFUSED = (
        "NetworkPolicyRefused",
        "Ask the cluster's administrator to let the operator create NetworkPolicies here, or to turn the chart's "
        "`networkPolicy.enabled` off.",
    )
    SERVICE_REFUSED = (
        "ServiceRefused",
        "A job under Recreate needs a Service. Have the quota on Services raised, or whatever else the message names "
        "lifted. The operator keeps trying.",
    )
    CLAIM_NOT_FOUND = ("ClaimNotFound", "Create the claim in the job's namespace, with the access mode ReadWriteMany.")
    CLAIM_NOT_BOUND = (
        "ClaimNotBound",
        "See why with `kubectl describe pvc`. Usually its storage class does not exist, or has no ReadWriteMany "
        "volumes.",
    )
    OUTPUT_IN_USE = (
        "OutputInUse",
        "Wait for the other job to finish, or delete it. To run both, create this job again with another "
        "`checkpoint.path`.",
    )
    UNSCHEDULABLE = (
        "Unschedulable",
        "Loosen the rule that the scheduler names, such as a pod affinity, or add a node that meets it. The job tries "
        "again when it is edited, and when the cluster changes.",
    )
    SCHEDULING_GATED = (
        "SchedulingGated",
        "Wait for the controller that owns the gate. If that is Kueue, put the label `kueue.x-k8s.io/queue-name` on "
        "the job and not on its template, and have TrainingJob added to Kueue's `externalFrameworks`.",
    )
    CONTAINER_CREATING = (
        "ContainerCreating",
        "Wait, if a large image is being pulled. Otherwise mend what the message names, often a volume that cannot be "
        "mounted there. A pod that stays stuck is tried on another node.",
    )
    VOLUME_NOT_SHARED = (
        "VolumeNotShared",
        "Use a claim with the access mode ReadWriteMany, or for the output `checkpoint.uri`. Or keep to one replica.",
    )
    DEVICES_NOT_FOUND = (
        "DevicesNotFound",
        "Create the DeviceClass, ResourceClaimTemplate or ResourceClaim that the message names, or correct its name.",
    )
    QUEUED = (
        "Queued",
        "Wait for Kueue to admit the job. `kubectl describe workloads` shows its queue and what it lacks.",
    )
    KUEUE_UNUSABLE = (
        "KueueUnusable",
        "Have the cluster's administrator mend what the message names, or remove the job's label "
        "`kueue.x-k8s.io/queue-name`.",
    )
    PEERS_NOT_DONE = (
        "PeersNotDone",
        "See with `steadystep logs JOB` what the other pods still do. If they need longer than the message says, set "
        "`stepTimeoutSeconds`.",
    )
    ERR_IMAGE_PULL = ("ErrImagePull", _CHECK_IMAGE)
    IMAGE_PULL_BACK_OFF = ("ImagePullBackOff", _CHECK_IMAGE)
    ERR_IMAGE_NEVER_PULL = ("ErrImageNeverPull", _CHECK_IMAGE)
    INVALID_IMAGE_NAME = ("InvalidImageName", _CHECK_IMAGE)
    CREATE_CONTAINER_CONFIG_ERROR = (
        "CreateContainerConfigError",
        "Create the Secret or ConfigMap that the message names, or correct the template.",
    )
    NO_GPU = (
        "NoGPU",
        "Mend the cause that the message names, in the image, the template or the node; `steadystep doctor --cluster` "
        "checks the result. If the job has failed, run `steadystep retry JOB`. On a test cluster whose GPUs are only "
        "a count, have the chart's `allowCpuFallback` set.",
    )
    AGENT_SILENT = (
        "AgentSilent",
        "If the node is down, wait for the pod's replacement. If every pod is silent, let the operator reach TCP port "
        "29470 in the namespace's NetworkPolicies.",
    )
    AGENT_TOO_NEW = (
        "AgentTooNew",
        "Have the operator upgraded, or install the operator's release of `steadystep` in the job's image.",
    )
    BACK_OFF = (
        "BackOff",
        "Read the script's error above, or in `steadystep logs JOB`. It is started again by itself. After a fix to "
        "the template, scale the job to 0 and back.",
    )
    OOM_KILLED = (
        "OOMKilled",
        "Raise the trainer container's memory limit, or lower `batch.maxMicroSize`. Then scale the job to 0 and back, "
        "or run `steadystep retry JOB` if it has failed.",
    )
    BACKOFF_LIMIT_EXCEEDED = ("BackoffLimitExceeded", _MEND_AND_RESUME)
    CANNOT_RUN = ("CannotRun", _MEND_AND_RESUME)
    EXTENSION_REFUSED = (
        "ExtensionRefused",
        "Nothing is lost. Set `duration` back to the value above, or give the template an image with this release of "
        "`steadystep` if it has an older one. Then run `steadystep retry JOB`. To train on under another schedule, "
        "create a job with `startFrom`.",
    )
    CHECKPOINT_FAILED = ("CheckpointFailed", _FREE_SPACE)
    STEP_LOG_FAILED = ("StepLogFailed", _FREE_SPACE)
    STORAGE_FAILED = ("StorageFailed", _FREE_SPACE)
    STORAGE_NOT_SHARED = (
        "StorageNotShared",
        "Create the job again on a claim whose files all nodes see, such as a ReadWriteMany volume on NFS.",
    )
    NO_PROGRESS = (
        "NoProgress",
        "The script's start and the loop's body have no time limit, so see where it stands with `steadystep logs "
        "JOB`. If it hangs there, delete its pods: they are replaced, and resume from the last checkpoint.",
    )
    CANNOT_CONNECT = (
        "CannotConnect",
        "Let the job's pods reach each other on every port, and check `NCCL_SOCKET_IFNAME` and `GLOO_SOCKET_IFNAME` "
        "if the template sets them. `steadystep doctor --cluster` tests the network.",
    )
    STATE_DOES_NOT_FIT = (
        "StateDoesNotFit",
        "Scale the job up, or make room for it: it goes on from its checkpoint. `steadystep plan --parameters` shows "
        "which sizes would do. Raise `minReplicas` to the least of them, so that the job holds no GPUs while it waits.",
    )
    STEP_OVERDUE = (
        "StepOverdue",
        "`steadystep logs JOB` has the stack of every thread. A worker that others wait for is replaced by itself; if "
        "all are stuck, look at the storage that they read. If the step is only slow, raise `stepTimeoutSeconds`, and "
        "scale the job to 0 and back.",
    )
    JOINER_TURNED_AWAY = (
        "JoinerTurnedAway",
        "Undo the change to the script or the data, and then change `replicas` to try again at once. To go on with "
        "the change instead, scale the job to 0 and back. If nothing has changed, have that node's devices checked. "
        "If it could not install its requirements, see that the pods can reach their package index.",
    )
    RESUME_DIFFERS = (
        "ResumeDiffers",
        "Nothing, if you changed the script or the data on purpose. Otherwise undo that, or put the variable that was "
        "lost in `state`, and run the job again in a new output folder.",
    )
    FAULTY_NODE = (
        "FaultyNode",
        "Have the node's devices checked, and cordon it if they are bad: other jobs still use it. If this job has "
        "pods there still, make room for it elsewhere.",
    )
    CANNOT_PAUSE = ("CannotPause", "Scale the job up again and let it finish, or delete it and lose the run.")
    NO_CLAIM = ("NoClaim", "To keep the output, create the job with a `checkpoint.claimName` or `checkpoint.uri`.")
    RESUMED_FROM_CHECKPOINT = ("ResumedFromCheckpoint", _LOSE_FEWER)
    RESTARTED_FROM_ZERO = ("RestartedFromZero", _LOSE_FEWER)
    SCHEDULE_DRIFT = (
        "ScheduleDrift",
        "The script has changed the batch or the schedule, as the message says. The steps so far stay as they were "
        "made, so mend the script and run it again in a new output folder.",
    )
    POD_FAILED = (
        "PodFailed",
        "Kubernetes could not run a pod. Its events say why: `kubectl describe pod`, on a pod that is listed above.",
    )
    OFF_PLAN = "OffPlan"  # of the condition ScheduleDrift, whose advice is given for it
    # All is well.
    COMPLETED = "Completed"
    GRANTED = "Granted"
    NONE_WANTED = "NoneWanted"
    ON_CLAIM = "OnClaim"
    IN_OBJECT_STORE = "InObjectStore"
    NONE_REPORTED = "NoneReported"


ADVICE = {str(reason): reason.advice for reason in Reason if reason.advice}


# The code of a job that was submitted with a folder is frozen, so neither a retry nor a pause takes up a fix.
_SUBMIT_AGAIN = (
    "Mend the error above; `steadystep logs JOB` has more. Then run `steadystep submit` again, with `--workdir`: the "
    "job keeps the code that it was submitted with until you do."
)
SCRIPT_FAILURES = (Reason.BACK_OFF, Reason.BACKOFF_LIMIT_EXCEEDED, Reason.CANNOT_RUN)


def advice_for(reason: str, *, is_submitted: bool = False) -> str:
    if is_submitted and reason in SCRIPT_FAILURES:
        return _SUBMIT_AGAIN
    return ADVICE.get(reason, Reason.POD_FAILED.advice)


@dataclass(frozen=True)
class Problem:
    """Something that a job's owner should be told."""

    reason: str  # a `Reason`, a phase, or whatever a kubelet says of a pod
    message: str = ""
