"""Replays the four workloads of the Pollux paper, and sets the results beside the published ones.

python benchmarks/scheduler.py FOLDER

FOLDER has workloads/workload-N.csv and profiles/APP/, from the branch osdi21-artifact of petuum/adaptdl.
"""

import argparse
from pathlib import Path
from statistics import fmean

from steadystep_operator.simulation.replay import replay
from steadystep_operator.simulation.scenario import PolicyName, Scenario
from steadystep_operator.simulation.tables import TableError
from steadystep_operator.simulation.workload import read_workload

# Mean and 99th-percentile completion times in seconds, from the authors' stored results.
POLLUX = [(2089, 39_105), (3323, 43_324), (2188, 14_570), (2721, 51_976)]
TIRESIAS = [(2474, 47_841), (5145, 58_423), (3876, 22_421), (3280, 65_577)]

CASES = [
    ("Tiresias, against the published Tiresias", Scenario(policy=PolicyName.TIRESIAS), TIRESIAS, "means within 5%"),
    ("Goodput, against Pollux", Scenario(), POLLUX, "a mean of at most 2,370 s"),
    ("Goodput with fixed batches, against Tiresias", Scenario(fixed_batch=True), TIRESIAS, "a mean of at most 3,130 s"),
    (
        "Goodput, event-driven with 2 s resizes and 30 s starts, against Pollux",
        Scenario(interval=0, resize_seconds=2, start_seconds=30),
        POLLUX,
        "a mean of at most 2,190 s, and the 99th percentile within 10%",
    ),
    ("Equal shares, against Pollux", Scenario(policy=PolicyName.FAIR), POLLUX, "none"),
]


def show(label, ours, theirs):
    cells = (f"{one:>9,.0f} ({one / other - 1:>+6.1%})" for one, other in zip(ours, theirs, strict=True))
    print(f"{label:>10}", *cells, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        workloads = [read_workload(folder / f"workloads/workload-{n}.csv", folder / "profiles") for n in (1, 2, 3, 4)]
    except TableError as mistake:
        parser.error(str(mistake))
    for title, scenario, published, target in CASES:
        print(f"\n{title}. Target: {target}\n{'workload':>10} {'mean (s)':>18} {'99th (s)':>18}")
        figures = []
        for number, (workload, theirs) in enumerate(zip(workloads, published, strict=True), start=1):
            outcome = replay(workload, scenario)
            figures.append((outcome.mean_completion_seconds, outcome.p99_completion_seconds))
            show(number, figures[-1], theirs)
        show("all", *(map(fmean, zip(*rows, strict=True)) for rows in (figures, published)))


if __name__ == "__main__":
    main()
