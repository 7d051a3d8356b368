"""An nvidia-smi that lists GPUs which torch will not find."""

import os


def with_nvidia_smi(folder, *gpus):
    """The variables for a process that is to find it. With no GPUs it fails, as when the driver is not loaded."""
    (program := folder / "bin/nvidia-smi").parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\nprintf '%s\\n' {' '.join(gpus)}\nexit {0 if gpus else 9}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ",".join(gpus) or "99"}
