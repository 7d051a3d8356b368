"""Runs tests/training/worker.py through the library, and the same problem through a plain torch loop."""

import asyncio
import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from steadystep.contract.order import EpochOrder
from steadystep.contract.timeouts import Timeouts
from steadystep_operator.api.jobfile import load_job
from steadystep_operator.cli.runs.display import PlainDisplay
from steadystep_operator.local.job import LocalJob
from steadystep_operator.local.launching import Launcher
from steadystep_operator.local.replica_env import ReplicaEnv
from support.jobs import finish, job_file, run_command, start
from support.ports import free_port
from training import large_problems, problems

WORKER = str(Path(problems.__file__).with_name("worker.py"))
FRAMEWORK_WORKER = str(Path(problems.__file__).with_name("framework_worker.py"))


class Lab:
    """One output folder, and the notes that its workers make."""

    def __init__(self, folder, python, worker=WORKER):
        self.folder, self.output, self._python, self._command = folder, folder / "output", python, [*python, worker]
        (folder / "notes").mkdir(parents=True)

    def job(self, script, batch, micro=None, **spec):
        spec["batch"] = {"globalSize": batch, "maxMicroSize": micro, "dropLast": spec.pop("dropLast", False)}
        spec["batch"]["adaptive"] = spec.pop("adaptive", None)
        return job_file(self.folder, self._command, self._env(script), **spec)

    def start(self, script, batch, micro=None, resize=None, **spec):
        """With the real interpreter for `steadystep run` and its agents, so that a test can find and signal them."""
        return start(run_command(self.job(script, batch, micro, **spec), self.output, resize))

    def go_on(self):
        (self.folder / "notes/go on").touch()

    def run(self, script, batch, micro=None, expect=0, resize=None, **spec):
        command = run_command(self.job(script, batch, micro, **spec), self.output, resize)
        return finish(start([*self._python, *command]), self.output, expect)

    def run_without_agent(self, script, workers=1, expect=0, **arguments):
        """As under plain python, or a launcher that sets torchrun's env."""
        env = self._env({**script, "run": {"output_dir": str(self.output), **arguments}})
        env |= {"WORLD_SIZE": str(workers), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        processes = [start(self._command, env=env | {"RANK": str(rank)}) for rank in range(workers)]
        return [finish(process, self.output, expect) for process in processes][0]  # noqa: RUF015

    def run_and_steer(self, script, batch, micro, steer, **spec):
        """With the coordinator in this process. `await steer(job)` runs beside it, and can scale it at any moment."""
        spec = load_job(self.job(script, batch, micro, **spec)).spec

        async def play():
            launcher = Launcher(spec, ReplicaEnv(spec, self.output, 4), [], None)
            job = LocalJob(spec, [], launcher, PlainDisplay(), Timeouts())
            async with asyncio.timeout(500), asyncio.TaskGroup() as tasks:
                tasks.create_task(steer(job))
                return await job.run()

        return asyncio.run(play())

    def notes(self, kind):
        path = self.folder / "notes" / f"{kind}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def extra_state(self):
        return torch.load(self.folder / "notes/state.pt", weights_only=True)

    def _env(self, script):
        return {"SCRIPT": json.dumps({**script, "notes": str(self.folder / "notes")})}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def script(problem="Regression", samples=50, **more):
    return {"problem": problem, "samples": samples, **more}


def mishap(do, step, place, *ranks, always=False):
    return {"do": do, "step": step, "in": place, "ranks": ranks, "always": always}


def batches_of(samples, batch, *, epochs=None, steps=None, seed=0, drop_last=False):
    batches, epoch = [], 0
    while epoch < epochs if epochs else len(batches) < steps:
        epoch += 1
        order = list(EpochOrder(samples, seed, epoch))
        assert sorted(order) == list(range(samples))
        cut = [order[start : start + batch] for start in range(0, samples, batch)]
        batches += [ids for ids in cut if len(ids) == batch or not drop_last]
    return batches[:steps]


def cosine(peak, total, warmup=0):
    def rate_after(steps):
        if steps < warmup:
            return peak * steps / warmup
        return peak * (1 + math.cos(math.pi * (steps - warmup) / (total - warmup))) / 2

    return rate_after


@dataclass
class Reference:
    problem: problems.Regression
    batches: list
    rates: list
    losses: list


def plain_loop(script, batches, rate_after=None, micro=None, skip=()):
    """One process, one pass a step unless `micro` is given, and nothing of the library."""
    problem = (vars(problems) | vars(large_problems))[script["problem"]](script["samples"])
    model, optimizer, rates, losses = problem.model, problem.optimizer, [], []
    scheduler = problems.SCHEDULERS[script["scheduler"]](optimizer, len(batches)) if "scheduler" in script else None
    if rate_after:
        first = optimizer.param_groups[0]["lr"]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda steps: rate_after(steps) / first)
    for number, ids in enumerate(batches, start=1):
        optimizer.zero_grad()
        loss = 0
        for part in torch.tensor(ids).split(micro or len(ids)):
            result = problem.loss(model, part)
            share = result[0] / result[1] if isinstance(result, tuple) else result * len(part) / len(ids)
            share.backward()
            loss += share.item()
        rates.append(optimizer.param_groups[0]["lr"])
        losses.append(None if math.isnan(loss) else loss)
        if problem.max_grad_norm:
            trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(trained, problem.max_grad_norm)
        if not math.isnan(loss) and number not in skip:
            optimizer.step()
        if scheduler:
            optimizer._opt_called = True  # no warning if the first update was skipped
            scheduler.step()
        problem.after_step(number)
    return Reference(problem, batches, rates, losses)


def assert_same_experiment(finished, reference, tolerance=1e-9):
    digests = [hashlib.sha256(np.array(ids, dtype="<u8").tobytes()).hexdigest() for ids in reference.batches]
    assert finished.column("step") == list(range(1, len(digests) + 1))
    assert finished.column("dataDigest") == digests
    assert finished.column("samples") == [len(ids) for ids in reference.batches]
    assert finished.column("lr") == pytest.approx(reference.rates, rel=1e-12, abs=1e-15)
    assert finished.column("loss") == pytest.approx(reference.losses, abs=tolerance)
    torch.testing.assert_close(finished.weights, reference.problem.model.state_dict(), rtol=0, atol=tolerance)
