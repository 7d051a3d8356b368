"""What a stream costs: bytes read, memory, resuming, pauses and speed.

    python benchmarks/streams [bytes] [memory] [resuming] [pauses] [speed]

The corpus is 200 shards of compressed JSON Lines, 2 GB once unpacked. They are links to five files of unequal lengths.
"""

import contextlib
import gzip
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRAIN = str(Path(__file__).with_name("train.py"))


def make_shards(folder):
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(2, 9))) for _ in range(5000)]
    for number, megabytes in enumerate((6, 8, 10, 12, 14)):
        with gzip.open(folder / f"{number:03}.jsonl.gz", "wt", compresslevel=1) as file:
            while file.tell() < megabytes * 10**6:
                file.writelines(json.dumps({"text": " ".join(draw.choices(words, k=400))}) + "\n" for _ in range(50))
    for number in range(5, 200):
        (folder / f"{number:03}.jsonl.gz").hardlink_to(folder / f"{number % 5:03}.jsonl.gz")


class Job:
    def __init__(self, root, *, model="none", data="stream", count=200, steps=None, replicas=1, **more):
        self.folder, batch = Path(tempfile.mkdtemp(dir=root)), 24 if model == "gpt" else 256
        settings = {"shards": str(root / "shards"), "notes": str(self.folder), "count": count, "steps": steps}
        settings |= {"model": model, "data": data, "batch": batch, **more}
        self.script = [sys.executable, TRAIN, json.dumps(settings)]
        spec = {
            "replicas": replicas,
            "gpusPerReplica": 0,
            "batch": {"globalSize": batch},
            "duration": {"steps": steps} if steps else {"epochs": 1},
            "template": {"spec": {"containers": [{"name": "trainer", "command": self.script}]}},
        }
        job = {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "a"}, "spec": spec}
        (self.folder / "job.json").write_text(json.dumps(job))

    def command(self, resize=None):
        steadystep, flags = Path(sys.executable).with_name("steadystep"), ["--resize", resize] if resize else []
        return [steadystep, "run", self.folder / "job.json", "--output", self.folder / "output", *flags]

    def run(self, resize=None):
        subprocess.run(self.command(resize), check=True, stdout=subprocess.DEVNULL)
        return self

    def noted(self, name):
        return list(map(float, (self.folder / name).read_text().split()))


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def bytes_read(root):
    """One epoch of 200 MB. What each worker reads to check itself is counted."""
    alone = sum(Job(root, count=20, counts=True).run().noted("bytes"))
    stored = sum(path.stat().st_size for path in sorted((root / "shards").iterdir())[:20])
    for name, replicas, resize in [("three workers", 3, None), ("1, 3 and 2 workers", 1, "30:3,60:2")]:
        together = sum(Job(root, count=20, counts=True, replicas=replicas).run(resize).noted("bytes"))
        print(f"bytes read by {name} / by one: {together / alone:.3f}; / the shards' own: {together / stored:.3f}")


def memory(root):
    """Of the worker and its readers, with shared pages counted once, over one epoch."""
    for count in (20, 200):
        process, peak = psutil.Popen(Job(root, count=count).command(), stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                workers = [one for one in process.children(recursive=True) if TRAIN in one.cmdline()[:2]]
                peak = max(peak, sum(one.memory_full_info().pss for one in workers))
            time.sleep(0.2)
        assert process.returncode == 0
        print(f"peak memory with {count * 10} MB: {peak / 1e6:.0f} MB")


def resuming(root):
    """From making the Run to its first step. A resume reads its open shards up to their places again."""
    job, places = Job(root), [*range(100, 300, 25), *range(650, 850, 25)]  # of about 950 steps
    for place in places:
        job.run(f"{place}:0")
    seconds = job.run().noted("first")[1:]
    early, late = seconds[:8], seconds[8:]
    ratio = statistics.median(late) / statistics.median(early)
    print(f"seconds to resume early: {spread(early)}; late: {spread(late)}; late / early: {ratio:.2f}")


def pauses(root):
    """From the last step before a resize to the first after it."""
    found, sizes = {}, list(zip(range(20, 220, 20), itertools.cycle((3, 2)), strict=False))
    for data in ("map-style", "stream"):
        job = Job(root, model="gpt", data=data, steps=220, replicas=2, grows=[k for k, n in sizes if n == 3])
        job.run(",".join(f"{k}:{n}" for k, n in sizes))
        for kind, size in (("grow", 3), ("shrink", 2)):
            found[kind, data] = [1000 * max(job.noted(f"gap {step}")) for step, to in sizes if to == size]
    for kind in ("grow", "shrink"):
        ours, usual = found[kind, "stream"], found[kind, "map-style"]
        ratio = statistics.median(ours) / statistics.median(usual)
        print(f"ms of a {kind}, stream: {spread(ours)}; map-style: {spread(usual)}; ratio: {ratio:.2f}")


def speed(root):
    """One worker, two reading processes, five turns each. With no model, reading is all that there is to do."""
    for model in ("gpt", "none"):
        ratios = []
        for _ in range(5):
            plain = Job(root, model=model, data="DataLoader", steps=220)
            subprocess.run(plain.script, check=True)
            ours = Job(root, model=model, steps=220).run().noted("rate")[0]
            ratios.append(ours / plain.noted("rate")[0])
        print(f"samples a second / a DataLoader's, with the model {model}: {spread(ratios)}; last: {ours:.0f} a second")


PARTS = {"bytes": bytes_read, "memory": memory, "resuming": resuming, "pauses": pauses, "speed": speed}

with tempfile.TemporaryDirectory() as name:
    (shards := Path(name, "shards")).mkdir()
    make_shards(shards)
    for part in sys.argv[1:] or PARTS:
        PARTS[part](Path(name))
