"""Each part imports only what it needs: a probe has no use for torch."""

import argparse
import signal
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description="Started by `steadystep doctor`, not by hand.")
    parser.add_argument("--seconds", type=int, required=True, help="the process ends itself after this long")
    parts = parser.add_subparsers(dest="part", required=True)
    probe = parts.add_parser("probe")
    probe.add_argument("--side", type=int, choices=(0, 1), required=True)
    probe.add_argument("--workers", type=int, required=True)
    probe.add_argument("--folder", type=Path, required=True, help="on the storage that is to be tested")
    probe.add_argument("--peer", type=Path, required=True, help="a file that will get the other probe's address")
    parts.add_parser("worker")
    parts.add_parser("train")
    options = parser.parse_args()

    signal.alarm(options.seconds)  # in case the doctor is gone
    if options.part == "probe":
        from steadystep.workloads.doctor.probe import run_probe

        for number in (signal.SIGTERM, signal.SIGALRM):  # a pod's first process would not even hear them
            signal.signal(number, lambda heard, _: sys.exit(128 + heard))
        run_probe(options.side, options.workers, options.folder, options.peer, options.seconds)
    elif options.part == "worker":
        from steadystep.workloads.doctor.worker import run_worker

        run_worker()
    else:
        from steadystep.workloads.doctor.training import train_and_compare

        train_and_compare()


if __name__ == "__main__":
    main()
