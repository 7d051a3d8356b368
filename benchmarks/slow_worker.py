"""Throughput of three workers, one of them twice as slow, with even and with balanced shares.

    python benchmarks/slow_worker.py

The processes, the collectives and the update are real. A device's work is a wait of 3 ms for each sample (6 ms on the
slow one), as a host waits for its GPU, so the result does not depend on having three cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, BATCH, SECONDS_A_SAMPLE = 200, 90, 0.003


def train():
    import torch

    import steadystep

    seconds = SECONDS_A_SAMPLE * (2 if os.environ["RANK"] == "1" else 1)
    model = torch.nn.Linear(32, 1)

    def loss_fn(model, batch):
        time.sleep(seconds * len(batch))
        return model(batch).square().mean()

    torch.manual_seed(0)
    run = steadystep.Run(model, torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(100 * BATCH, 32))
    for _ in run.train(loss_fn):
        pass


def samples_a_second(balance):
    """Over the whole run, with the steps that it takes to find the speeds."""
    spec = {
        "replicas": 3,
        "gpusPerReplica": 0,
        "batch": {"globalSize": BATCH, "balance": balance},
        "duration": {"steps": STEPS},
        "template": {"spec": {"containers": [{"name": "trainer", "command": ["python", __file__, "train"]}]}},
    }
    job = {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "slow"}, "spec": spec}
    with tempfile.TemporaryDirectory() as output:
        command = [Path(sys.executable).with_name("steadystep"), "run", "-", "--output", output]
        subprocess.run(command, input=json.dumps(job), text=True, check=True, stdout=subprocess.DEVNULL)
        times = [json.loads(line)["time"] for line in Path(output, "steps.jsonl").read_text().splitlines()]
    return BATCH * (STEPS - 1) / (times[-1] - times[0])


def main():
    even, balanced = samples_a_second(False), samples_a_second(True)
    print(
        f"even: {even:.0f} samples/s   balanced: {balanced:.0f} samples/s   ratio: {balanced / even:.2f} (ideal 1.67)"
    )


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
