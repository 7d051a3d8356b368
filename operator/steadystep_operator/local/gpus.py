"""This machine's GPUs, found without torch, and which of them a replica gets."""

import os
import subprocess
from collections.abc import Sequence

_QUERY = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")


def visible_gpus() -> list[str]:
    """Names that CUDA_VISIBLE_DEVICES accepts."""
    try:
        installed = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not installed:
        return installed
    return [name for name in chosen.replace(" ", "").split(",") if name and name != "-1"]


def least_used(gpus: Sequence[str], in_use: Sequence[str], count: int) -> list[str]:
    """`in_use` names a GPU once for each replica that has it."""
    return sorted(gpus, key=in_use.count)[:count]
