"""Steadystep beside torchrun, torchft and plain DDP, on the CPU. `make bench` runs it; docs/benchmarks.md explains it.

python benchmarks/peers [--rounds N] [pauses] [large] [throughput] [checks] [memory]
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median, variance

import pauses
from problem import GLOBAL_BATCH
from systems import HERE, Relaunch, Steadystep, Torchft, Torchrun, job_spec, local_job

EVENTS = ["grow", "kill a worker", "kill rank 0", "shrink"]


def spread(values, unit=1000, digits=0):
    low, middle, high = (f"{unit * value:,.{digits}f}" for value in (min(values), median(values), max(values)))
    return f"{middle} ({low} to {high})"


def row(*cells):
    print(f"{cells[0]:<30}" + "".join(f"{cell:<26}" for cell in cells[1:]).rstrip(), flush=True)


def result_of_job(script, model, variables, **spec):
    with tempfile.TemporaryDirectory() as name:
        results = Path(name, "results")
        job = job_spec(script, model, {**variables, "RESULTS": str(results)}, backoffLimit=0, **spec)

        async def run():
            return await local_job(job, Path(name)).run()

        assert (result := asyncio.run(run())).phase == "Succeeded", result
        return json.loads(results.read_text())


def result_of_pair(script, **variables):
    with tempfile.TemporaryDirectory() as name:
        results = Path(name, "results")
        env = os.environ | variables | {"MODEL": "large", "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
        env["RESULTS"] = str(results)
        pair = [subprocess.Popen([sys.executable, HERE / script], env=env | {"RANK": rank}) for rank in "01"]
        assert [process.wait() for process in pair] == [0, 0]
        return json.loads(results.read_text())


def show_pauses(rounds):
    found = {
        kind: asyncio.run(pauses.measure(kind, "small", EVENTS, rounds)) for kind in (Steadystep, Torchrun, Torchft)
    }
    row("Small model, ms", "Steadystep", "torchrun", "torchft", "torchrun / ours", "torchft / ours")
    for event in ("step", *EVENTS):
        ours, *theirs = (found[kind][event] for kind in found)
        row(event, *map(spread, (ours, *theirs)), *(f"{median(one) / median(ours):.2f}" for one in theirs))
    relaunch = asyncio.run(pauses.measure(Relaunch, "small", ["grow", "shrink"], rounds))
    for event in ("grow", "shrink"):
        ratio = median(found[Torchrun][event]) / median(relaunch[event])
        row(f"{event}, Relaunch", spread(relaunch[event]), "", "", f"{ratio:.2f}")


def show_large(rounds):
    ours, sent = (
        asyncio.run(pauses.measure(Steadystep, "large", ["grow", "shrink"], rounds)),
        result_of_pair("send_once.py"),
    )
    row(
        f"Large model, {sent['bytes'] / 1e6:.0f} MB, ms",
        "grow",
        "shrink",
        "step",
        "sending once",
        "(grow - step) / sending",
    )
    ratio = (median(ours["grow"]) - median(ours["step"])) / median(sent["seconds"])
    row("", *map(spread, (ours["grow"], ours["shrink"], ours["step"], sent["seconds"])), f"{ratio:.2f}")


def show_throughput(rounds):
    row("Throughput / plain DDP's", "1 worker", "2 workers")
    for model, turn in (("small", 32), ("large", 16)):
        for mode in ("Rounding", "Bitwise"):
            batch = {"globalSize": GLOBAL_BATCH[model]}
            batch |= {"maxMicroSize": GLOBAL_BATCH[model] // 2} if mode == "Bitwise" else {}
            turns = rounds * (4 if model == "small" else 1) + 1
            spec = {"batch": batch, "reproducibility": mode, "duration": {"steps": turn * turns}}
            ratios = [result_of_job("beside_ddp.py", model, {"TURN": str(turn)}, replicas=n, **spec) for n in (1, 2)]
            row(f"{model} model, {mode}", *(spread(one, unit=1, digits=2) for one in ratios))


def show_checks(rounds):
    row("Two workers", "with / without the checks", "their own time, ms", "of a step")
    for model, steps in (("small", 200 * rounds), ("large", 50 * rounds)):
        found = result_of_job("cost_of_checks.py", model, {}, replicas=2, duration={"steps": steps})
        step, ratio = mean(found["without"]), mean(found["without"]) / mean(found["with"])
        error = sum(variance(found[kind]) / len(found[kind]) for kind in ("with", "without")) ** 0.5 / step
        row(
            f"{model} model",
            f"{ratio:.3f} +- {error:.3f}",
            f"{1000 * found['added']:.2f}",
            f"{found['added'] / step:.2%}",
        )


def show_memory(rounds):
    spec = {"replicas": 2, "checkpoint": {"everySteps": 20}, "duration": {"steps": 20 * rounds + 16}}
    ours, plain = (
        result_of_job("memory_and_saving.py", "large", {}, **spec),
        result_of_pair("memory_and_saving.py", PLAIN="1"),
    )
    row("Large model", "Steadystep", "reference", "ratio")
    row(
        "peak memory, MB", *(f"{one['peak'] / 1e6:.0f}" for one in (ours, plain)), f"{ours['peak'] / plain['peak']:.2f}"
    )
    ratio = median(ours["blocked"]) / median(ours["copy"])
    row("blocked by a checkpoint, ms", spread(ours["blocked"]), spread(ours["copy"]), f"{ratio:.2f}")


def main():
    parts = {
        "pauses": show_pauses,
        "large": show_large,
        "throughput": show_throughput,
        "checks": show_checks,
        "memory": show_memory,
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    if Path("/proc/net/route").read_text().count("\n") > 1:
        # torchrun and torchft listen on every interface, so they get a network with none but loopback.
        inside = ("sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh", sys.executable, *sys.argv)
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--uts", *inside])
    os.environ["GLOO_SOCKET_IFNAME"], os.environ["CUDA_VISIBLE_DEVICES"] = socket.if_indextoname(1), ""
    print(f"Medians, with the least and the most. {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start.")
    for name in options.parts:
        print()
        parts[name](options.rounds)


main()
