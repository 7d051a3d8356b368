"""Each system as something that can be given a size, and have a worker killed."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from problem import GLOBAL_BATCH, ON_A_GPU

from steadystep.contract.timeouts import Timeouts
from steadystep.training.link.elastic import serve_store
from steadystep_operator.api.rules import checked
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.local.job import LocalJob
from steadystep_operator.local.launching import Launcher
from steadystep_operator.local.replica_env import ReplicaEnv

HERE = Path(__file__).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class _Silent:
    def progress(self, _): ...
    def resized(self, _): ...
    def say(self, _): ...


def job_spec(script, model, variables, **spec):
    env = [
        {"name": name, "value": value} for name, value in {**variables, "MODEL": model, "OMP_NUM_THREADS": "1"}.items()
    ]
    # The job asks for no GPU, or each of its workers would wait for a card of its own.
    cards = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"
    command = [*(("env", cards) if model in ON_A_GPU else ()), sys.executable, str(HERE / script)]
    container = {"command": command, "env": env}
    defaults = {"gpusPerReplica": 0, "batch": {"globalSize": GLOBAL_BATCH[model]}, "duration": {"steps": 10**6}}
    return checked(
        TrainingJobSpec.model_validate({**defaults, **spec, "template": {"spec": {"containers": [container]}}})
    )


def local_job(spec, folder):
    launcher = Launcher(spec, ReplicaEnv(spec, folder / "output", 3), [], lambda _: None)
    return LocalJob(spec, [], launcher, _Silent(), Timeouts())


class Steadystep:
    """The coordinator of `steadystep run`, scaled while it trains as the operator's would be."""

    script, strategy = "train_steadystep.py", "InPlace"

    def __init__(self, folder, model):
        variables = {"STEP_TIMES": str(folder / "times")}
        spec = job_spec(self.script, model, variables, replicas=2, resizeStrategy=self.strategy)
        self._job = local_job(spec, folder)
        self._running = asyncio.create_task(self._job.run())

    def scale(self, size):
        self._job.scale(size)

    def started(self):
        """How many replicas have imported, built their model and warmed up."""
        return len(self._job._roster.members)

    def replace(self, pid):
        """It does so by itself."""

    async def close(self):
        self._job.scale(0)
        await self._running


class Relaunch(Steadystep):
    script, strategy = "train_accelerate.py", "Relaunch"


class _Peer:
    def __init__(self, folder, model):
        self._env = os.environ | {"STEP_TIMES": str(folder / "times"), "MODEL": model, "OMP_NUM_THREADS": "1"}
        self._log = (folder / "log").open("ab")
        self._port, self._replicas, self._started = free_port(), [], []
        if server := self._server():
            self._start(*server)
        self.scale(2)

    def scale(self, size):
        self._replicas += [self._start(*self._replica()) for _ in range(size - len(self._replicas))]
        while len(self._replicas) > size:
            self._replicas.pop().terminate()

    async def close(self):
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()
            process.wait()
        self._log.close()

    def _start(self, *command):
        self._started.append(psutil.Popen(command, env=self._env, stdout=self._log, stderr=subprocess.STDOUT))
        return self._started[-1]


class Torchrun(_Peer):
    """Tuned: the store in a process of its own, short timers, and workers forked from an agent that has imported."""

    def _server(self):
        self._env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        store = f"torch.distributed.TCPStore('127.0.0.1', {self._port}, is_master=True, wait_for_workers=False)"
        return sys.executable, "-c", f"import signal, torch; store = {store}; signal.pause()"

    def _replica(self):
        return (
            *(sys.executable, "-c", "import torch._dynamo; from torch.distributed.run import main; main()"),
            *("--nnodes=1:4", "--nproc-per-node=1", "--max-restarts=100", "--monitor-interval=0.05"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._port}", "--rdzv-id=benchmark"),
            "--rdzv-conf=is_host=false,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3",
            *("--local-addr=127.0.0.1", "--run-path", "--start-method=fork", str(HERE / "train_torchrun.py")),
        )

    def replace(self, pid):
        """Its agent lives, and does so."""


class Ddp(_Peer):
    """Of two workers, for good."""

    def _server(self):
        self._store = serve_store("127.0.0.1")  # rank 0's own would listen on every interface
        self._env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port), "WORLD_SIZE": "2"}
        self._env["TORCHELASTIC_USE_AGENT_STORE"] = "True"

    def _replica(self):
        return "env", f"RANK={len(self._started)}", sys.executable, HERE / "train_ddp.py"


class Torchft(_Peer):
    def _server(self):
        self._env["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{self._port}"
        # With slower steps, such short timeouts would keep dropping a replica from the quorum.
        short = ("--join_timeout_ms=100", "--heartbeat_timeout_ms=300") if self._env["MODEL"] == "small" else ()
        program = Path(sys.executable).with_name("torchft_lighthouse")
        return program, f"--bind=127.0.0.1:{self._port}", "--min_replicas=1", "--quorum_tick_ms=10", *short

    def _replica(self):
        return sys.executable, HERE / "train_torchft.py"

    def started(self):
        return sum(Path(f"{self._env['STEP_TIMES']}.{replica.pid}").exists() for replica in self._replicas)

    def replace(self, pid):
        size = len(self._replicas)
        self._replicas = [replica for replica in self._replicas if replica.pid != pid]
        self.scale(size)
