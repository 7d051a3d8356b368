"""The examples at the foot of each command's help."""

EXAMPLES = {
    "plan": (
        "steadystep plan job.yaml",
        "steadystep plan job.yaml --replicas 8 -o json",
        "steadystep plan job.yaml --replicas 4 --for accelerate",
    ),
    "run": (
        "steadystep run job.yaml --output runs/lm",
        "steadystep run job.yaml --output runs/lm --resize 80:3,160:2",
    ),
    "submit": (
        "steadystep submit job.yaml --workdir . --follow",
        "steadystep submit job.yaml --workdir . --restart",
        "steadystep submit job.yaml --workdir . --dry-run",
    ),
    "status": ("steadystep status", "steadystep status lm -n vision", "steadystep status lm --watch --exit-status"),
    "logs": ("steadystep logs lm", "steadystep logs lm -n vision --follow", "steadystep logs runs/lm"),
    "fetch": (
        "steadystep fetch lm ./lm",
        "steadystep fetch lm ./lm -n vision --checkpoints",
        "steadystep fetch s3://runs/lm ./lm",
    ),
    "retry": ("steadystep retry lm", "steadystep retry lm -n vision"),
    "plot": (
        "steadystep plot runs/lm",
        "steadystep plot runs/resized runs/fixed -o both.svg",
        "steadystep plot runs/lm --tensorboard boards --follow",
    ),
    "compare": ("steadystep compare runs/resized runs/fixed", "steadystep compare runs/a runs/b --tolerance 1e-3"),
    "samples": ("steadystep samples runs/lm --step 1013",),
    "export": (
        "steadystep export runs/lm --output lm.safetensors",
        "steadystep export runs/lm --step 1000 --output early.safetensors",
    ),
    "doctor": (
        "steadystep doctor",
        "steadystep doctor --cluster -n vision --storage-class nfs",
        "steadystep doctor --cluster --job job.yaml -o json",
    ),
    "simulate": (
        "steadystep simulate workload.csv --profiles profiles --nodes 4",
        "steadystep simulate workload.csv --profiles profiles --policy fair --plot gpus.png",
    ),
    "operator": (
        "steadystep operator --trainer-image registry.example/steadystep-trainer:0.2.0",
        "steadystep operator --namespace vision --lease ops/steadystep --log-format json",
    ),
}
FIRST_STEPS = tuple(EXAMPLES[command][0] for command in ("plan", "run", "plot", "status"))


def epilog(examples: tuple[str, ...]) -> str:
    """A paragraph that begins with a backspace is not wrapped."""
    return "\n".join(("\b", "Examples:", *(f"  {example}" for example in examples)))
