"""An examination of this machine: the probes are plain processes, and the job is a `steadystep run`."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from steadystep.contract import env
from steadystep.contract.doctor import STAGES, STEPS_IN_A_STAGE, Address
from steadystep_operator.cli.base.arguments import writing
from steadystep_operator.cli.doctor.examination import Sighting
from steadystep_operator.cli.doctor.jobs import Shape, training_job
from steadystep_operator.local.gpus import least_used, visible_gpus
from steadystep_operator.local.replica_env import LOOPBACK

_STOP_SECONDS = 3
# The second waits for the killed replica's replacement. It is given spare steps, in case the kill undoes one.
_RESIZES = ",".join(f"{stages * STEPS_IN_A_STAGE}:{size}" for stages, size in zip((1, 3, 5), STAGES[1:], strict=True))


class ThisMachine:
    def __init__(self, folder: Path | None, gpus: int | None, seconds: int) -> None:
        """Each of the two replicas has `gpus`; by default half of those that are here."""
        self._gpus = [] if gpus == 0 else visible_gpus()
        if gpus is None:
            # An nvidia-smi that lists nothing is a driver that does not work, and no reason to settle for the CPU.
            has_driver = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
            gpus = max(1, len(self._gpus) // 2) if has_driver else 0
        self._shape = Shape(gpus, seconds, python=sys.executable)
        self._env = os.environ | {env.NEEDS_GPU: "1" if gpus else ""}
        if 0 < len(self._gpus) < 2 * gpus:
            self._env[env.SHARE_GPUS] = "1"
        with writing("--folder", folder or Path(tempfile.gettempdir())):
            self._storage = Path(tempfile.mkdtemp(prefix="steadystep-doctor-", dir=folder)).absolute()
        self._scratch = Path(tempfile.mkdtemp(prefix="steadystep-doctor-"))
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}  # by their output

    def start_probes(self) -> None:
        in_use: list[str] = []
        for side in (0, 1):
            in_use += (gpus := least_used(self._gpus, in_use, self._shape.gpus))
            visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus or not self._shape.gpus else {}
            command = self._shape.probe_command(side, self._storage / "probe", self._scratch / f"peer-{side}")
            self._start(f"probe-{side}", command, {env.HOST: LOOPBACK, **visible})

    def introduce(self, side: int, other: Address) -> None:
        draft = self._scratch / "draft"
        draft.write_text(other.model_dump_json())
        draft.replace(self._scratch / f"peer-{side}")

    def start_training(self) -> None:
        self._processes.clear()
        (file := self._scratch / "job.json").write_text(json.dumps(training_job("doctor", self._shape)))
        options = (f"--output={self._storage / 'run'}", f"--resize={_RESIZES}")
        self._start("job", [sys.executable, "-m", "steadystep_operator.cli.main", "run", str(file), *options], {})

    def scale(self, replicas: int) -> None:
        """The run was given its sizes when it began."""

    def look(self) -> list[Sighting]:
        sightings = []
        for output, process in self._processes.items():
            code = process.poll()  # first, or its last lines could be missed
            lines = output.read_text(errors="replace").splitlines()
            sightings.append(Sighting(lines, succeeded=code == 0, failed=bool(code)))
        return sightings

    def events(self) -> list[str]:
        return []

    def close(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):  # a run takes the second for "at once"
            for process in self._processes.values():
                process.send_signal(number)
            for process in self._processes.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
        for folder in (self._storage, self._scratch):
            shutil.rmtree(folder, ignore_errors=True)

    def _start(self, name: str, command: Sequence[str], variables: Mapping[str, str]) -> None:
        with (output := self._scratch / name).open("ab") as file:
            self._processes[output] = subprocess.Popen(
                command,
                cwd=self._scratch,
                env={**self._env, **variables},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C is for the doctor, which then ends it
            )
