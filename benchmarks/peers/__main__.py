"""Steadystep beside torchrun, torchft and plain DDP, on the CPU. `make bench` runs it; docs/benchmarks.md explains it.

python benchmarks/peers [--rounds N] [pauses] [large] [sharding] [throughput] [checks] [memory]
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
from problem import GLOBAL_BATCH, parameters_of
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


def result_of_peers(script, workers, **variables):
    with tempfile.TemporaryDirectory() as name:
        results = Path(name, "results")
        env = os.environ | variables | {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(workers)}
        env["RESULTS"] = str(results)
        command = [sys.executable, HERE / script]
        peers = [subprocess.Popen(command, env=env | {"RANK": str(rank)}) for rank in range(workers)]
        assert [process.wait() for process in peers] == [0] * workers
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
    for model in ("large", "300MB", "1GB"):
        ours, theirs = (
            asyncio.run(pauses.measure_grows(kind, model, -(-rounds // 2))) for kind in (Steadystep, Torchft)
        )
        row(f"{12 * parameters_of(model) / 1e6:,.0f} MB of state, ms", "Steadystep", "torchft")
        for name in ours:
            row(name, spread(ours[name]), spread(theirs[name]))
        for gap in ("longest gap", "after its start-up"):
            pairs = [(median(one[gap]), median(one["step on two"] + one["step on three"])) for one in (ours, theirs)]
            row(f"{gap} / step", *(f"{longest / usual:.2f}" for longest, usual in pairs))
            row(f"{gap} - step", *(f"{1000 * (longest - usual):,.0f}" for longest, usual in pairs))
    row("20,000 tensors, ms", "Steadystep")
    for name, seconds in asyncio.run(pauses.measure_grows(Steadystep, "many", 1)).items():
        row(name, spread(seconds))


def show_sharding(rounds):
    row("1 GB of state, four workers", "peak memory, MB", "of Bitwise's", "a step, ms", "throughput / Bitwise's")
    steps = rounds + 3
    spec = {"replicas": 4, "batch": {"globalSize": 8, "maxMicroSize": 2}, "duration": {"steps": steps}}
    ours = {
        "Bitwise": {"reproducibility": "Bitwise"},
        "Bitwise, Optimizer": {"reproducibility": "Bitwise", "sharding": "Optimizer"},
        "Rounding, Optimizer": {"sharding": "Optimizer"},
        "Rounding, Full": {"sharding": "Full", "resizeStrategy": "Relaunch"},
    }
    found = {
        name: result_of_job("sharded.py", "1GB", {"STEPS": str(steps)}, **spec, **own) for name, own in ours.items()
    }
    for name in ("DDP", "ZeroRedundancyOptimizer", "FSDP2"):
        found[name] = result_of_peers("sharded.py", 4, MODEL="1GB", PLAIN=name, STEPS=str(steps))
    peak, step = max(found["Bitwise"]["peaks"]), median(found["Bitwise"]["steps"])
    for name, one in found.items():
        ratios = f"{max(one['peaks']) / peak:.2f}", f"{step / median(one['steps']):.2f}"
        row(name, spread(one["peaks"], unit=1e-6), ratios[0], spread(one["steps"]), ratios[1])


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
        result_of_peers("memory_and_saving.py", 2, MODEL="large", PLAIN="1"),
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
        "sharding": show_sharding,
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
