"""From `kubectl scale` to the first step at the new size, and how much of that the job stood still.

Run it in `make cluster-shell`: python benchmarks/cluster_resize.py
"""

import json
import subprocess
import time
from statistics import median

ROUNDS, NAME = 3, "resize-benchmark"


def kubectl(*arguments, stdin=None):
    return subprocess.run(["kubectl", *arguments], input=stdin, text=True, check=True, stdout=subprocess.PIPE).stdout


def status_with(condition):
    while not condition(status := json.loads(kubectl("get", "trainingjob", NAME, "-o=json")).get("status", {})):
        time.sleep(0.1)
    return status


def resize(replicas):
    """The time includes that for the news to reach status, and for one poll."""
    before = status_with(lambda status: status.get("phase") == "Running" and "stepTime" in status)
    began = time.monotonic()
    kubectl("scale", "trainingjob", NAME, f"--replicas={replicas}")
    after = status_with(lambda status: status.get("resizes") != before.get("resizes"))
    return time.monotonic() - began, after["resizes"][-1]["pauseSeconds"]


def main():
    spec = {"replicas": 2, "batch": {"globalSize": 24}, "duration": {"steps": 10**6}}
    job = {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": NAME}, "spec": spec}
    kubectl("create", "--filename=-", stdin=json.dumps(job))
    try:
        found = [resize(replicas) for _ in range(ROUNDS) for replicas in (3, 2)]
    finally:
        kubectl("delete", "trainingjob", NAME)
    for name, rounds in (("grow", found[::2]), ("shrink", found[1::2])):
        whole, still = (f"{median(one):.2f} s ({min(one):.2f} to {max(one):.2f})" for one in zip(*rounds, strict=True))
        print(f"{name}: {whole} in all; between two steps {still}")


main()
