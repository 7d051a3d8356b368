"""How one installation of the operator is set up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    trainer_image: str | None = None
    trainer_image_pull_policy: str | None = None
    gpu_resource: str = "nvidia.com/gpu"
    namespaces: tuple[str, ...] = ()  # none: all
    metrics_host: str = "127.0.0.1"
    metrics_port: int = 8080


class StartupError(Exception):
    """The operator cannot start, for a reason that its administrator can put right."""
