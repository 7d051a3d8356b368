"""The operator on a real API server and scheduler, with 1,000 made-up nodes, 1,000 jobs and 5,000 pods.

    python benchmarks/operator_at_scale.py [--nodes 1000] [--no-agents]

It needs `make tools` and Linux, and takes about ten minutes. This process stands in for the kubelets, and for the
pods' agents: each holds a connection to the operator and reports once a second, on an address in 127.0.0.0/8. Each job
reports a step a second and a model of its speed, so the operator writes progress and makes forecasts.
With --no-agents the pods are bound and never start.
"""

import argparse
import asyncio
import contextlib
import ipaddress
import json
import os
import random
import resource
import ssl
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from steadystep.contract.env import AGENT_PORT
from steadystep.contract.goodput.steptime import StepTimeModel
from steadystep.contract.messages import Report, decode, encode
from steadystep.contract.timeouts import Timeouts
from support.apiserver import api_server, program, running
from support.documents import job_document, template
from support.operator_rig import ON_CLAIM, Operator, Scene
from support.scripted_agent import progress

REPLICAS, GPUS_A_NODE, NAMESPACES = 5, 8, 20
ZONE, RACK = "topology.kubernetes.io/zone", "example.com/rack"
FLAGS = ("--lease=default/steadystep", f"--topology-key={ZONE}", f"--topology-key={RACK}")
WINDOW_SECONDS = 75  # longer than the operator's minute between full lists
HEARTBEAT_SECONDS = Timeouts().heartbeat
SCALES = 100
STEP_TIME = StepTimeModel(pass_seconds=0.01, sample_seconds=0.04)
SCRAPE_SECONDS = 15  # as the chart's ServiceMonitor


class Agent:
    """Follows every generation at once."""

    def __init__(self, name):
        self.name, self.writer = name, None
        self.report, self.step = Report(phase="ready", store_port=1), 0
        self.line = encode(self.report)

    def speak(self):
        if self.report.is_main:
            self.step += 1
            figures = progress(self.step, step_time=STEP_TIME, work_left=1e6 - self.step, world_size=REPLICAS)
            self.line = encode(self.report.updated(Report(progress=figures.model_copy(update={"total_steps": 10**6}))))
        if self.writer:
            self.writer.write(self.line)

    async def converse(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.readline()
            self.writer = writer
            self.speak()
            while line := await reader.readline():
                generation = decode(line)
                names = [seat.name for seat in generation.seats]
                if self.name in names:
                    state = {"generation": generation.number, "holds_state": True, "is_main": names[0] == self.name}
                    self.report = Report(phase="training", store_port=1, **state)
                    self.line = encode(self.report)
                    self.speak()
        if self.writer is writer:
            self.writer = None


class Cluster:
    def __init__(self, session, with_agents):
        self.session, self.with_agents = session, with_agents
        self.made, self.bound, self.agents, self.listeners = set(), set(), [], []
        self.newest_pod = {}  # by job: when it was first seen
        self.to_start = asyncio.Queue()
        self.metrics, self.scraped = "", asyncio.Event()

    async def send(self, method, path, body):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self.session.request(method, path, data=json.dumps(body), headers={"Content-Type": kind}) as answer:
            await answer.read()

    async def watch_pods(self):
        while True:
            async with self.session.get("/api/v1/pods?watch=true") as answer:
                async for line in answer.content:
                    pod = json.loads(line)["object"]
                    metadata = pod["metadata"]
                    if "name" in metadata and metadata["name"] not in self.made:
                        self.made.add(metadata["name"])
                        self.newest_pod[metadata["labels"]["steadystep.dev/job"]] = time.monotonic()
                    if "nodeName" in pod.get("spec", ()) and metadata["name"] not in self.bound:
                        self.bound.add(metadata["name"])
                        self.to_start.put_nowait((metadata["namespace"], metadata["name"]))

    async def start_pods(self):
        while self.with_agents:
            namespace, name = await self.to_start.get()
            self.agents.append(agent := Agent(name))
            host = str(ipaddress.IPv4Address("127.77.0.0") + len(self.agents))
            self.listeners.append(await asyncio.start_server(agent.converse, host, AGENT_PORT))
            state = {"name": "trainer", "state": {"running": {}}, "image": "any", "imageID": "", "restartCount": 0}
            status = {"phase": "Running", "podIP": host, "containerStatuses": [{**state, "ready": True}]}
            await self.send("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}/status", {"status": status})

    async def beat(self):
        for tick in range(sys.maxsize):
            began = time.monotonic()
            for agent in self.agents[tick % 20 :: 20]:
                agent.speak()
            await asyncio.sleep(began + HEARTBEAT_SECONDS / 20 - time.monotonic())

    async def scrape(self, operator):
        while True:
            await asyncio.sleep(SCRAPE_SECONDS)
            self.metrics = await asyncio.to_thread(operator.get, "/metrics") or ""
            self.scraped.set()

    async def writes(self):
        """By resource, from anyone, as the API server counts them."""
        async with self.session.get("/metrics") as answer:
            lines = [line for line in (await answer.text()).splitlines() if line.startswith("apiserver_request_total")]
        counts = Counter()
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.labels["verb"] not in ("GET", "LIST", "WATCH"):
                    counts[sample.labels["resource"]] += int(sample.value)
        return counts

    async def settle(self, operator, pods):
        """Until the pods are bound and, with agents, train."""
        began = time.monotonic()
        while True:
            await asyncio.sleep(3)
            assert operator.running, operator.log.read_text()[-3000:]
            assert time.monotonic() < began + 1800, f"gave up with {len(self.bound)} pods bound"
            if len(self.bound) < pods:
                continue
            self.scraped.clear()
            await self.scraped.wait()
            lines = self.metrics.splitlines()
            training = sum(float(line.split()[-1]) for line in lines if line.startswith("steadystep_job_replicas{"))
            is_leading = "steadystep_operator_leader 1.0" in lines
            is_heard = training == pods and all(agent.writer for agent in self.agents)
            if is_leading and (is_heard or not self.with_agents):
                assert len(self.made) == pods, f"{len(self.made)} pods were made, not {pods}"
                return


def say(text):
    print(f"{text}   (load average {os.getloadavg()[0]:.1f})", flush=True)


def peak_megabytes(operator):
    lines = Path(f"/proc/{operator.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def cpu_seconds(operator):
    fields = Path(f"/proc/{operator.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


async def measure(cluster, operator, jobs):
    pods = REPLICAS * len(jobs)
    began, spec = time.monotonic(), template(resources={"requests": {"cpu": "1", "memory": "4Gi"}})
    for name, path in jobs.items():
        await cluster.send("POST", path, job_document(name, replicas=REPLICAS, checkpoint=ON_CLAIM, template=spec))
    await cluster.settle(operator, pods)
    say(f"{len(jobs)} jobs and {pods} pods in {time.monotonic() - began:.0f} s; peak {peak_megabytes(operator):.0f} MB")

    await asyncio.to_thread(operator.terminate)
    began = time.monotonic()
    await asyncio.to_thread(operator.start, *FLAGS)
    await cluster.settle(operator, pods)
    say(f"a restarted operator has caught up in {time.monotonic() - began:.0f} s")

    before, cpu = await cluster.writes(), cpu_seconds(operator)
    await asyncio.sleep(WINDOW_SECONDS)
    writes, cores = await cluster.writes() - before, (cpu_seconds(operator) - cpu) / WINDOW_SECONDS
    say(f"writes in {WINDOW_SECONDS} s of steady training: {dict(writes)}; {cores:.2f} cores")

    async def scale(name, delay):
        await asyncio.sleep(delay)  # on a schedule, so that a slow answer does not hold back the next question
        asked = time.monotonic()
        await cluster.send("PATCH", f"{jobs[name]}/{name}/scale", {"spec": {"replicas": REPLICAS + 1}})
        return name, asked

    chosen = random.Random(0).sample(sorted(jobs), min(SCALES, len(jobs)))
    asked = await asyncio.gather(*(scale(name, n * WINDOW_SECONDS / len(chosen)) for n, name in enumerate(chosen)))
    await cluster.settle(operator, pods + len(chosen))
    seconds = [cluster.newest_pod[name] - moment for name, moment in asked]
    median, p95 = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
    say(f"from a scale to its pod: median {median:.2f} s, p95 {p95:.2f} s, most {max(seconds):.2f} s of {len(seconds)}")
    say(f"times that the Lease was lost: {operator.log.read_text().count('Lost the lease')}")
    say(f"peak memory since the restart: {peak_megabytes(operator):.0f} MB")


async def run(server, operator, options):
    scenes = [Scene(server, operator) for _ in range(NAMESPACES)]
    for scene in scenes:
        scene.add_claim()
    for number in range(options.nodes):
        scenes[0].add_node(f"node-{number}", GPUS_A_NODE, {ZONE: f"z{number % 4}", RACK: f"r{number // 64}"})
    operator.start(*FLAGS)
    async with aiohttp.ClientSession(
        f"https://127.0.0.1:{server.port}",
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=server.certificate)),
        headers={"Authorization": f"Bearer {server.token}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as session:
        cluster = Cluster(session, options.agents)
        async with asyncio.TaskGroup() as group:
            chores = [
                group.create_task(work()) for work in (cluster.watch_pods, cluster.beat, *[cluster.start_pods] * 8)
            ]
            chores.append(group.create_task(cluster.scrape(operator)))
            await measure(cluster, operator, {f"job-{n}": scenes[n % NAMESPACES].jobs for n in range(options.nodes)})
            await asyncio.to_thread(operator.terminate)
            for chore in chores:
                chore.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=1000, help="and as many jobs")
    parser.add_argument("--agents", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as name, api_server(folder := Path(name)) as server:
        scheduler = [program("kube-scheduler"), f"--kubeconfig={server.kubeconfig()}", "--leader-elect=false"]
        scheduler += ["--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500"]
        operator = Operator(server.kubeconfig(), folder / "operator.log", timeouts=None)
        with running(scheduler, folder / "scheduler.log"), contextlib.ExitStack() as stack:
            stack.callback(operator.kill)
            asyncio.run(run(server, operator, options))


if __name__ == "__main__":
    main()
