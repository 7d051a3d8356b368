"""Pretrains a language model on 70% prose and 30% code, streamed from compressed shards and packed into windows.

The shards are made of Python's own help pages and sources, so it needs no download.
"""

import gzip
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn import functional

import steadystep
from steadystep.data import Mix, Stream
from steadystep.workloads.gpt.model import GPT

CONTEXT, END_OF_TEXT = 32, b"\0"


def write_shards(folder, name, documents, count):
    """Stands in for the shards that you have."""
    shards = [Path(folder, f"{name}-{number}.jsonl.gz") for number in range(count)]
    for number, shard in enumerate(shards):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in documents[number::count])
        shard.write_bytes(gzip.compress(lines.encode(), mtime=0))  # the same bytes on every worker
    return shards


def read(shard):
    """Packs documents end to end, so nothing is padded. A window's last byte is only a target, and begins the next."""
    tokens = bytearray()
    with gzip.open(shard) as lines:
        for line in lines:
            tokens += json.loads(line)["text"].encode() + END_OF_TEXT
            while len(tokens) > CONTEXT:
                yield torch.tensor(list(tokens[: CONTEXT + 1]))
                del tokens[:CONTEXT]


def loss_fn(model, windows):
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


torch.manual_seed(0)
model = GPT(layers=1, width=48, heads=4, context=CONTEXT, dropout=0.1)
optimizer = torch.optim.AdamW(model.parameters())

with tempfile.TemporaryDirectory() as folder:
    sources = [file.read_text("utf-8") for file in sorted(Path(json.__file__).parent.glob("*.py"))]
    *prose, held_out = write_shards(folder, "prose", list(dict.fromkeys(topics.values())), 24)
    code = write_shards(folder, "code", sources, 3)
    mixture = Mix([(Stream(prose, read, shuffle_buffer=1000), 0.7), (Stream(code, read, shuffle_buffer=200), 0.3)])

    run = steadystep.Run(model, optimizer, mixture, max_grad_norm=1.0)
    for step in run.train(loss_fn):
        if step.number % 20 == 0:
            metrics = run.evaluate(Stream([held_out], read), lambda model, windows: {"loss": loss_fn(model, windows)})
            if run.is_main:
                print(f"step {step.number}: {metrics}")
