"""What measuring the gradient noise costs, and what an adaptive batch gains, on the bundled trainer.

python benchmarks/adaptive.py
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

RATE = {"schedule": "Cosine", "peak": 2e-3, "warmupSteps": 50}


def run(batch, steps, *flags, replicas=1):
    """The step log, and the final held-out loss."""
    container = {"args": ["--eval-every=0"]}
    spec = {"replicas": replicas, "gpusPerReplica": 0, "batch": batch, "duration": {"steps": steps}}
    spec |= {"learningRate": RATE, "template": {"spec": {"containers": [container]}}}
    job = {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "gpt"}, "spec": spec}
    with tempfile.TemporaryDirectory() as output:
        command = [Path(sys.executable).with_name("steadystep"), "run", "-", "--output", output, *flags]
        text = subprocess.run(command, input=json.dumps(job), text=True, check=True, stdout=subprocess.PIPE).stdout
        log = [json.loads(line) for line in Path(output, "steps.jsonl").read_text().splitlines()]
    return log, float(re.search(r"final: held-out loss (\S+)", text)[1])


def cost(log, interval):
    """From the steps that measure, against the others of the same run."""
    seconds = {later["step"]: later["time"] - earlier["time"] for earlier, later in pairwise(log)}
    measuring, other = (
        median(s for step, s in seconds.items() if (step % interval == 0) == one) for one in (True, False)
    )
    return (measuring - other) / (measuring + (interval - 1) * other)


def main():
    layouts = {"one pass": ({}, 1), "two passes": ({"maxMicroSize": 12}, 1), "two workers": ({}, 2)}
    for name, (limit, replicas) in layouts.items():
        batch = {"globalSize": 24, **limit}
        fixed, _ = run(batch, 400, replicas=replicas)
        held, _ = run(batch | {"adaptive": {"maxGlobalSize": 24}}, 400, replicas=replicas)
        print(
            f"cost of measuring, {name}: {cost(fixed, 32):.1%}; under an adaptive batch {cost(held, 8):.1%}", flush=True
        )

    for name, more in (("fixed", {}), ("adaptive", {"adaptive": {"maxGlobalSize": 128}})):
        log, loss = run({"globalSize": 4, **more}, 4000, "--resize=400:2,800:1")
        print(f"{name}: {len(log)} steps, {log[-1]['time'] - log[0]['time']:.0f} s, held-out loss {loss:.4f}")
    for line in (log[len(log) * tenth // 10 - 1] for tenth in (1, 4, 7, 10)):
        print(f"  step {line['step']}: noise scale {line['noiseScale']:.0f}, batch {line['globalBatchSize']}")


main()
