"""Seeded faults at random instants. `make chaos` runs the long form."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import random
import signal

import psutil
import pytest

from steadystep.store import locate
from support.jobs import SHORT_TIMEOUTS, Finished, finish, read_log, wait_until
from support.training import Lab, mishap, script

STEPS, FAULTS, BATCH, MICRO = 200, 10, 29, 6
JOB = {"duration": {"steps": STEPS}, "reproducibility": "Bitwise", "checkpoint": {"everySteps": 4}, "backoffLimit": 99}
SCRIPT = script("Noisy", 100, scheduler="one_cycle", evaluate_at=list(range(0, STEPS, 3)))
# An odd number of them, so that each meets both kinds of storage.
KINDS = {
    "mixture": {"data": "mixture"},
    "plain": {},
    **{name: {"data": name} for name in ("stream", "by length", "weighted", "sequential", "whole")},
}
SHARDED = ["Deep", "DeepUnderMuon", "DeepUnderAdafactor"]  # with sharding Optimizer
PRELOADED = "LargeAndDecayed"
KINDS_OF_STATE = {name: {"problem": name, "scheduler": "cosine"} for name in (*SHARDED, PRELOADED)}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        option, storages, kinds = metafunc.config.option, itertools.cycle(["folder", "s3"]), itertools.cycle(KINDS)
        jobs = [(f"{option.chaos_seed}.{job}", next(storages), next(kinds)) for job in range(option.chaos_jobs)]
        for job in range(option.chaos_large_jobs):
            kind = [*SHARDED, PRELOADED][job % 4]
            jobs.append((f"{option.chaos_seed}.large.{job}", ("folder", "s3")[job // 4 % 2], kind))
        metafunc.parametrize(("seed", "storage", "kind"), jobs)


@pytest.fixture(scope="module")
def undisturbed_run(tmp_path_factory, python):
    @functools.cache
    def run(kind):
        lab = Lab(tmp_path_factory.mktemp("undisturbed"), python)
        finished = lab.run(SCRIPT | (KINDS | KINDS_OF_STATE)[kind], BATCH, MICRO, **JOB)
        scores = {(note["step"], note["loss"]) for note in lab.notes("metrics")}
        assert len(scores) == len(SCRIPT["evaluate_at"]) - 1
        return finished, scores

    return run


class Mischief:
    def __init__(self, lab, job, draw, s3, done, is_compared_in_parts):
        self.lab, self.job, self.draw, self.s3, self.done, self.seen = lab, job, draw, s3, done, set()
        self.is_compared_in_parts = is_compared_in_parts

    async def play(self):
        kinds = [self.kill, self.freeze, self.terminate, self.kill_all, self.scale, self.two_at_once]
        kinds += [self.flip_a_weight, self.flip_a_moment, self.pass_a_nan, self.hang]
        kinds += [self.stop_the_store, self.cut_the_writer_off] * 2 if self.s3 else [self.fill_the_disk]
        for step in sorted(self.draw.sample(range(1, STEPS - 10), FAULTS)):
            if self.draw.random() < 0.4:
                await asyncio.sleep(self.draw.uniform(0, 1.5))  # in the wake of the last fault
            else:
                while self.steps_made() < step:
                    await asyncio.sleep(0.02)
                await asyncio.sleep(self.draw.uniform(0, 0.05))
            while not self.workers():
                await asyncio.sleep(0.02)
            fault = self.draw.choice(kinds)
            while inspect.isawaitable(happening := fault()) and not await happening:
                fault = self.draw.choice(kinds)  # that one cannot happen now
            self.done.append(fault.__name__)
        self.lab.go_on()

    def workers(self):
        """Those that have reached `train`, each with its agent."""
        found = []
        for note in self.lab.notes("started"):
            replica = self.job._replicas.get(note["member"])
            with contextlib.suppress(psutil.NoSuchProcess):
                if replica and not replica.ended and (worker := psutil.Process(note["pid"])).net_connections():
                    found.append((worker, psutil.Process(replica.process.pid)))
        return found

    def send(self, number, choose):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            for process in choose(*self.draw.choice(self.workers())):
                process.send_signal(number)
                if number == signal.SIGSTOP:  # back in time, or after it has been written off
                    seconds = self.draw.choice([0.05, 1.2, 6]) * SHORT_TIMEOUTS.silence
                    asyncio.get_running_loop().call_later(seconds, self.thaw, process)

    def thaw(self, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    def kill(self):
        self.send(signal.SIGKILL, lambda worker, agent: [self.draw.choice([worker, worker, agent])])

    def freeze(self):
        self.send(signal.SIGSTOP, lambda worker, agent: self.draw.choice([[worker], [agent], [worker, agent]]))

    def terminate(self):
        self.send(signal.SIGTERM, lambda worker, agent: [self.draw.choice([worker, agent])])

    def kill_all(self):
        for worker, _ in self.workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    def scale(self):
        self.job.scale(self.draw.choice([size for size in (2, 3, 4) if size != self.job._size]))

    async def fill_the_disk(self):
        (marker := self.lab.folder / "notes/disk full").touch()
        await asyncio.sleep(self.draw.uniform(0.1, 1.5))
        marker.unlink()
        return True

    async def stop_the_store(self):
        """For less than a request's timeout or for more, and perhaps with another fault meanwhile."""
        with self.s3.stopped():
            await asyncio.sleep(self.draw.choice([0.5, 2, 13]))
            self.draw.choice([self.kill, self.scale, lambda: None])()
            await asyncio.sleep(self.draw.uniform(0, 2))
        return True

    async def cut_the_writer_off(self):
        """It wakes up in the middle of whatever it was writing, once a successor has made steps."""
        if not await self.trains_undisturbed():
            return False
        main = next(note["pid"] for note in reversed(self.lab.notes("steps")) if note["is_main"])
        frozen = [process for pair in self.workers() if pair[0].pid == main for process in pair]
        for process in frozen:
            process.suspend()
        await self.makes_steps()
        for process in frozen:
            self.thaw(process)
        return True

    async def flip_a_weight(self):
        return await self.flip("weight")

    async def flip_a_moment(self):
        return await self.flip("moment")

    async def flip(self, kind):
        """Only a peer can see it, so no other fault may take that peer before the step's vote."""
        if not await self.trains_undisturbed():
            return False
        # A part's turn may be some steps away. By then a low bit has been rounded off, or the job is at the gate.
        if self.is_compared_in_parts and self.steps_made() > STEPS - 12:
            return False
        before = self.divergences()
        if not await self.order(f"flip {kind} {self.draw.randrange(16 * self.is_compared_in_parts, 32)}"):
            return False
        while self.divergences() <= before:
            await asyncio.sleep(0.02)
        return True

    async def pass_a_nan(self):
        """Two in one step would be a NaN that stays."""
        return await self.trains_undisturbed() and await self.order("nan") and (await self.makes_steps() or True)

    async def hang(self):
        return await self.trains_undisturbed() and await self.order("hang")

    async def order(self, what):
        """To a worker of the last step. False if it has no further step to make."""
        pid = self.lab.notes("steps")[-1]["pid"]
        (draft := self.lab.folder / "notes/draft").write_text(what)
        order = draft.rename(draft.with_name(f"order-{pid}"))
        while order.exists() and psutil.pid_exists(pid) and not self.is_at_the_gate():
            await asyncio.sleep(0.01)
        with contextlib.suppress(FileNotFoundError):
            order.unlink()
            return False
        return True

    async def trains_undisturbed(self):
        while not self.is_at_the_gate():
            names = self.job._roster.members
            if len(names) == self.job._size and await self.makes_steps() and names == self.job._roster.members:
                processes = [process for pair in self.workers() for process in pair]
                with contextlib.suppress(psutil.NoSuchProcess):
                    if all(process.status() != psutil.STATUS_STOPPED for process in processes):
                        return not self.is_at_the_gate()
            await asyncio.sleep(0.02)
        return False

    async def makes_steps(self):
        first = len(self.lab.notes("steps"))
        while len({note["step"] for note in self.lab.notes("steps")[first:]}) < 3:
            if self.is_at_the_gate():
                return False
            await asyncio.sleep(0.05)
        return True

    def is_at_the_gate(self):
        return self.steps_made() >= STEPS - 1

    def steps_made(self):
        if self.s3:  # which may not answer
            return next((note["step"] for note in reversed(self.lab.notes("steps"))), 0)
        return len(read_log(self.lab.output))

    def divergences(self):
        reports = [connection.report for connection in self.job._coordinator._connections.values()]
        self.seen |= {report.divergence for report in reports if report and report.divergence}
        return len(self.seen)

    def two_at_once(self):
        for fault in self.draw.choices([self.kill, self.freeze, self.terminate, self.scale], k=2):
            fault()


@pytest.mark.usefixtures("short_timeouts")
def test_faults_at_random_instants_leave_the_same_bytes(lab, seed, storage, kind, undisturbed_run, capfd, request):
    undisturbed, expected_scores = undisturbed_run(kind)
    draw, folder, s3 = random.Random(seed), lab.output, request.getfixturevalue("s3") if storage == "s3" else None
    lab.output = locate(s3.new_uri()) if s3 else folder
    gate = mishap("wait for the test", STEPS - 1, "body", *range(4), always=True)
    paced = {**SCRIPT, "seconds_a_sample": 0.0025, "mishaps": [gate], "takes_orders": True, "no_space": {"in": "fsync"}}
    paced |= (KINDS | KINDS_OF_STATE)[kind]
    spec = {"replicas": 3, "minReplicas": draw.choice([1, 2]), "stepTimeoutSeconds": 3, **JOB}
    spec |= {"sharding": "Optimizer"} if kind in SHARDED else {}
    faults = []

    async def play(job):
        await Mischief(lab, job, draw, s3, faults, kind in KINDS_OF_STATE).play()

    result = lab.run_and_steer(paced, BATCH, MICRO, play, **spec)

    run = Finished(s3.download(str(lab.output), folder) if s3 else folder, 0, "".join(capfd.readouterr()))
    print("Faults:", *faults)
    assert (result.phase, len(faults)) == ("Succeeded", FAULTS), run.text
    assert "Traceback" not in run.text, run.text
    flips = sum(fault.startswith("flip") for fault in faults)
    assert run.text.count("goes back to its last verified state") == flips, run.text
    assert "does not compute what" not in run.text, run.text
    for column in ("step", "lr", "loss", "dataDigest"):
        assert run.column(column) == undisturbed.column(column), run.text
    assert run.weight_bytes == undisturbed.weight_bytes
    scores = [(note["step"], note["loss"]) for note in lab.notes("metrics")]
    if flips and kind in KINDS_OF_STATE:  # one may be evaluated before it is found. That step is then made again
        scores = dict(scores).items()
    assert set(scores) == expected_scores


@pytest.mark.timeout(1800)
def test_memory_and_descriptors_stay_flat_over_resizes(lab, request):
    resizes = request.config.option.chaos_resizes
    resize = ",".join(f"{step}:{2 + step % 2}" for step in range(1, resizes + 1))
    early, late = resizes // 4 * 2, resizes + 1
    process = lab.start(
        script(measure=True, mishaps=[mishap("wait for the test", late, "body", 0)]),
        6,
        duration={"steps": late + 1},
        replicas=2,
        resize=resize,
    )

    def main_at(step):
        def noted():
            return [note for note in lab.notes("steps") if note["is_main"] and note["step"] == step]

        wait_until(noted, seconds=900)
        return noted()[0]

    coordinator, half_way = psutil.Process(process.pid), main_at(early + 1)
    before = {
        coordinator: (coordinator.num_fds(), coordinator.memory_info().rss),
        psutil.Process(half_way["pid"]): (half_way["descriptors"], half_way["memory"]),
    }
    main_at(late)
    # The last group's sockets are closed by a thread, which a step can overtake.
    wait_until(lambda: all(one.num_fds() <= descriptors + 4 for one, (descriptors, _) in before.items()))
    used = [(before[one], (one.num_fds(), one.memory_info().rss)) for one in before]
    lab.go_on()
    assert "steadystep: warning" not in finish(process, lab.output).text, "no check has raised a false alarm"
    print("Descriptors and bytes of the coordinator and the main worker, half way and at the end:", used)

    for (_, memory_before), (_, memory) in used:
        assert memory <= memory_before + 4 * 2**20, used
