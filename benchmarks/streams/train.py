"""What is measured: a script on shards of compressed JSON Lines. Its one argument says how, as JSON."""

import gzip
import json
import random
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import steadystep
from steadystep.data import Stream
from steadystep.workloads.gpt.model import GPT

BUFFER, READERS = 1000, 2
settings = json.loads(sys.argv[1])
shards, notes = sorted(Path(settings["shards"]).iterdir())[: settings["count"]], Path(settings["notes"])
window = 65 if settings["model"] == "gpt" else 8192


def note(name, value):
    with (notes / name).open("a") as file:
        file.write(f"{value}\n")


class Counted:
    def __init__(self, file):
        self._file = file

    def read(self, size):
        note("bytes", len(data := self._file.read(size)))
        return data


def read(shard):
    text = bytearray()
    with shard.open("rb") as file, gzip.open(Counted(file) if settings.get("counts") else file) as lines:
        for line in lines:
            text += json.loads(line)["text"].encode()
            while len(text) >= window:
                yield torch.frombuffer(text[:window], dtype=torch.uint8)
                del text[:window]


class Shuffled(IterableDataset):
    """As people write it for a DataLoader."""

    def __iter__(self):
        buffer, worker = [], get_worker_info()
        for shard in shards[worker.id :: worker.num_workers]:
            for sample in read(shard):
                if len(buffer) < BUFFER:
                    buffer.append(sample)
                else:
                    yield buffer[place := random.randrange(BUFFER)]
                    buffer[place] = sample
        yield from buffer


def loss_fn(model, windows):
    if settings["model"] == "gpt":
        return functional.cross_entropy(model(windows[:, :-1].long()).flatten(0, 1), windows[:, 1:].flatten().long())
    return model(windows[:, :1].float()).mean()


def plain_steps():
    for _, batch in zip(
        range(settings["steps"]), DataLoader(Shuffled(), settings["batch"], num_workers=READERS), strict=False
    ):
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
        yield


torch.manual_seed(0)
torch.set_num_threads(1)
is_gpt = settings["model"] == "gpt"
model = GPT(layers=2, width=64, heads=4, context=64, dropout=0) if is_gpt else torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
began = time.monotonic()
if settings["data"] == "DataLoader":
    steps = plain_steps()
elif settings["data"] == "stream":
    steps = steadystep.Run(model, optimizer, Stream(shards, read, BUFFER), loader_workers=READERS).train(loss_fn)
else:
    steps = steadystep.Run(model, optimizer, list(read(shards[0]))).train(loss_fn)
note("started", 1)
times, left_body = [], 0
for step in steps:
    times.append(time.monotonic())
    if len(times) == 1:
        note("first", times[0] - began)
    if "grows" in settings:
        if step.number == len(times):  # on the worker that has been there from the start
            note(f"gap {step.number - 1}", times[-1] - left_body)
        if step.number in settings["grows"]:  # a planned resize would otherwise wait for its joiner to start
            while len((notes / "started").read_text().split()) < 3 + settings["grows"].index(step.number):
                time.sleep(0.1)
            time.sleep(2)
        left_body = time.monotonic()
note("rate", settings["batch"] * (len(times) - 21) / (times[-1] - times[20]) if times[21:] else 0)
