"""The env of a local replica: this shell's, with what its pod would have."""

import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path

from steadystep.contract import env
from steadystep.contract.expansion import TooLong, with_expanded
from steadystep.contract.settings import SettingError
from steadystep.store import Location
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.local.source import source_folder

LOOPBACK = "127.0.0.1"


class ReplicaEnv:
    def __init__(self, spec: TrainingJobSpec, output: Location, most_replicas: int) -> None:
        self._spec, self._output = spec, output.absolute()
        cores_each = (os.cpu_count() or 1) // (most_replicas * spec.workers_per_replica)
        # The thread count changes the bits, also of what a script computes before it makes its Run.
        self._threads = 1 if spec.experiment().bitwise else max(1, cores_each)
        source = spec.source(lambda path: source_folder(path, output))
        self._settings = spec.job_settings(uuid.uuid4().hex, source, None if isinstance(output, Path) else str(output))

    def of(self, size: int, node_rank: int, plumbing: Mapping[str, str]) -> dict[str, str]:
        spec = self._spec
        ours = {
            **spec.plan_env(size, node_rank),
            env.OUTPUT_DIR: str(self._output) if isinstance(self._output, Path) else self._own_folder(),
            env.SETTINGS: self._settings.model_dump_json(),
            **plumbing,
        }
        inherited = {
            "OMP_NUM_THREADS": str(self._threads),
            **os.environ,
            # `python` is the one that has steadystep, whether or not its environment is activated.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        }
        own = [(one.name, one.value or "") for one in spec.trainer_container().env if one.value_from is None]
        try:
            return with_expanded(inherited | ours, [(name, value) for name, value in own if name not in ours])
        except TooLong as error:
            raise SettingError("spec.template.spec.containers", str(error)) from None

    def _own_folder(self) -> str:
        """For the script's own files, which its agent takes to the store."""
        folder = tempfile.mkdtemp(prefix="steadystep-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder
