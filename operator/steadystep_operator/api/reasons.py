"""What to do about each reason that a job's status can give. docs/troubleshooting.md has the same words."""

UNSEEN = "Unseen"  # the one reason that is not the operator's: a job with no status at all

# JOB stands for the job's name and namespace.
_BY_REASONS = {
    (UNSEEN,): "Ask the cluster's administrator whether the operator runs, and whether its `namespaces` has this one.",
    ("UnreadableStatus",): (
        "Have the operator upgraded to the release that last ran this job. If its status was edited, create the job "
        "again: with `checkpoint.path` set to its output folder, it resumes."
    ),
    ("InsufficientCapacity",): (
        "Wait for room, or ask for less: lower `minReplicas`, or loosen the template's requests, selectors and "
        "`placement.within`. If the message names a quota, have it raised."
    ),
    ("Preempted",): (
        "Wait: the job grows back by itself when there is room. To keep its GPUs, give its template a higher "
        "`priorityClassName`."
    ),
    ("AwaitingRoom",): (
        "Wait while other pods finish their step and leave. If it lasts beyond their grace period, look for pods "
        "that are stuck in Terminating."
    ),
    ("PriorityClassNotFound",): "Correct the template's `priorityClassName`, or have that PriorityClass created.",
    ("UnknownTopologyKey",): "Set `placement.within` to one of the operator's topology keys, or remove it.",
    ("InvalidCommand",): (
        "Give the trainer container the `command` that one worker runs, such as `[python, train.py]`, with no "
        "launcher in front of it."
    ),
    ("InvalidTemplate",): "Correct the field that the message names, with `kubectl edit tj JOB`.",
    ("InvalidSpec",): "Correct the job file until `steadystep plan` accepts it. Then create the job again.",
    ("NoImage",): "Name an `image` in the template, or have the chart's `trainer.image` set.",
    ("PodRefused",): (
        "Change the template to meet the rule that the message names: usually Pod Security, a quota or a webhook. "
        "If a webhook cannot be reached, tell the cluster's administrator. The operator keeps trying."
    ),
    ("NetworkPolicyRefused",): (
        "Ask the cluster's administrator to let the operator create NetworkPolicies here, or to turn the chart's "
        "`networkPolicy.enabled` off."
    ),
    ("ServiceRefused",): (
        "A job under Recreate needs a Service. Have the quota on Services raised, or whatever else the message names "
        "lifted. The operator keeps trying."
    ),
    ("ClaimNotFound",): "Create the claim in the job's namespace, with the access mode ReadWriteMany.",
    ("ClaimNotBound",): (
        "See why with `kubectl describe pvc`. Usually its storage class does not exist, or has no ReadWriteMany "
        "volumes."
    ),
    ("OutputInUse",): (
        "Wait for the other job to finish, or delete it. To run both, create this job again with another "
        "`checkpoint.path`."
    ),
    ("Unschedulable",): (
        "The scheduler refuses the node that the operator chose, and another is tried. If that goes on, loosen the "
        "rule that the message names, such as a pod affinity or a volume's zone."
    ),
    ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"): (
        "Check the image's name and tag, and the template's `imagePullSecrets` and `imagePullPolicy`."
    ),
    ("CreateContainerConfigError",): "Create the Secret or ConfigMap that the message names, or correct the template.",
    ("AgentSilent",): (
        "If the node is down, wait for the pod's replacement. If every pod is silent, let the operator reach TCP port "
        "29470 in the namespace's NetworkPolicies."
    ),
    ("AgentTooNew",): (
        "Have the operator upgraded, or install the operator's release of `steadystep` in the job's image."
    ),
    ("BackOff",): (
        "Read the script's error above, or in `steadystep logs JOB`. It is started again by itself. After a fix to "
        "the template, scale the job to 0 and back."
    ),
    ("OOMKilled",): (
        "Raise the trainer container's memory limit, or lower `batch.maxMicroSize`. Then scale the job to 0 and back, "
        "or create it again if it has failed."
    ),
    ("BackoffLimitExceeded", "CannotRun"): (
        "Mend the error above; `steadystep logs JOB` has more. Then create the job again. With `checkpoint.path` set "
        "to this job's output folder, it resumes."
    ),
    ("CheckpointFailed", "StepLogFailed", "StorageFailed"): (
        "Free space on the claim, enlarge it, or let the pods' user write to it. Until then, losing every worker "
        "loses all steps since the last checkpoint."
    ),
    ("StorageNotShared",): (
        "Create the job again on a claim whose files all nodes see, such as a ReadWriteMany volume on NFS."
    ),
    ("NoProgress",): (
        "See where the script stands with `steadystep logs JOB`. If it hangs, delete its pods: they are replaced, and "
        "resume from the last checkpoint. A step that is only slow needs nothing."
    ),
    ("CannotPause",): "Scale the job up again and let it finish, or delete it and lose the run.",
    ("NoClaim",): "To keep the output, create the job with a `checkpoint.claimName`.",
    ("ResumedFromCheckpoint", "RestartedFromZero"): (
        "Nothing: the lost steps are done again. To lose fewer next time, use a claim, and lower "
        "`checkpoint.everySteps` or `checkpoint.everyMinutes`."
    ),
    ("ScheduleDrift",): (
        "The script has changed the batch or the schedule, as the message says. The steps so far stay as they were "
        "made, so mend the script and run it again in a new output folder."
    ),
}
ADVICE = {reason: advice for reasons, advice in _BY_REASONS.items() for reason in reasons}
ADVICE["PodFailed"] = _OF_KUBERNETES = (
    "Kubernetes could not run a pod. Its events say why: `kubectl describe pod`, on a pod that is listed above."
)


def advice_for(reason: str) -> str:
    """The operator passes on whatever a kubelet says of a pod, so there are reasons that no list can hold."""
    return ADVICE.get(reason, _OF_KUBERNETES)
