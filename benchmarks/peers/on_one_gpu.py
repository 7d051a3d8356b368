"""All that one card can show, in one report. `make test-gpu` runs it; docs/development.md explains it.

python benchmarks/peers/on_one_gpu.py [--report FILE] [--no-tests]
"""

import argparse
import asyncio
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from itertools import pairwise
from pathlib import Path
from statistics import median

import pauses
import problem
import torch
from systems import HERE, Ddp, Steadystep

HAS_GPU = torch.cuda.is_available()
SECONDS_IN_ALL, SECONDS_FOR_TESTS = 460, 240
EVENTS = ["grow", "kill a worker", "shrink"]


def describe_machine():
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    if not HAS_GPU:
        return f"**No GPU was found.** The tests used the simulated device, and the figures are the CPU's. {software}."
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{torch.cuda.get_device_name()}, {software}, NCCL {nccl}. All workers share the card, and talk over TCP."


def choose_model():
    """Three workers must fit on the card."""
    if not HAS_GPU:
        return "small"
    return "1B" if torch.cuda.get_device_properties(0).total_memory > 70 * 2**30 else "100M"


def run_tests():
    jobs = "4" if HAS_GPU else "0"
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu", "-n", jobs, "-q", "-rA", "--tb=short"]
    limit = ["timeout", "--signal=INT", "--kill-after=10", str(SECONDS_FOR_TESTS)]
    done = subprocess.run([*limit, *command], cwd=HERE.parents[1], stdout=subprocess.PIPE, text=True)
    return done.returncode == 0, f"```\n{done.stdout.strip()}\n```"


async def seconds_a_step(kind, model):
    with tempfile.TemporaryDirectory() as folder:
        system = kind(Path(folder), model)
        try:
            steps = await pauses.steady_steps(Path(folder, "times"), 2, 9)
        finally:
            await system.close()
    return median(later.time - earlier.time for earlier, later in pairwise(steps[-7:]))


async def throughput(model):
    ours, theirs = await seconds_a_step(Steadystep, model), await seconds_a_step(Ddp, model)
    return f"Two workers take {ours:.3f} s a step, and {theirs:.3f} s with plain DDP: {theirs / ours:.2f} of its speed."


async def pause_table(model):
    found = await pauses.measure(Steadystep, model, EVENTS, rounds=1)
    rows = [f"| {event} | {median(found[event]):.3f} |" for event in ("step", *EVENTS)]
    return "\n".join(["Each includes one ordinary step.\n", "| Event | Seconds |", "| --- | --- |", *rows])


def measured(measuring, deadline):
    try:
        return True, asyncio.run(asyncio.wait_for(measuring, deadline - time.monotonic()))
    except Exception:
        return False, f"Failed:\n\n```\n{traceback.format_exc()}```"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-report.md"))
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    options, started, model = parser.parse_args(), time.monotonic(), choose_model()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    size = f"{problem.parameters_of(model):,} parameters"
    parts = {} if options.no_tests else {"Tests": run_tests}
    parts[f"Throughput, {size}"] = lambda: measured(throughput(model), started + SECONDS_IN_ALL)
    parts[f"Pauses, {size}"] = lambda: measured(pause_table(model), started + SECONDS_IN_ALL)

    options.report.parent.mkdir(parents=True, exist_ok=True)
    all_passed = True
    with options.report.open("w", buffering=1) as report:  # each part as it ends, in case a later one does not

        def say(text):
            print(text, flush=True)
            print(text, file=report)

        say(f"# Steadystep on one GPU\n\n{describe_machine()}")
        for title, part in parts.items():
            passed, text = part()
            all_passed &= passed
            say(f"\n## {title}\n\n{text}")
        say(f"\n{'Passed' if all_passed else 'FAILED'} in {time.monotonic() - started:.0f} s.")
    sys.exit(not all_passed)


main()
