"""Teaches a sentence-embedding model a shop's order codes, with in-batch negatives over the whole step."""

import itertools
import random
import sys

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import steadystep

NAME = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
COLOURS = {"red": "rd", "blue": "bl", "green": "gn", "black": "bk", "white": "wt", "yellow": "yw"}
MATERIALS = {"oak": "ok", "steel": "sl", "glass": "gs", "wicker": "wk", "marble": "mb"}
ITEMS = {"chair": "ch", "table": "tb", "lamp": "lp", "shelf": "sf", "mirror": "mr", "bench": "bn", "desk": "dk"}

pairs = [
    (f"{ITEMS[item]} {MATERIALS[material]} {COLOURS[colour]}", f"a {colour} {item} made of {material}")
    for colour, material, item in itertools.product(COLOURS, MATERIALS, ITEMS)
]
random.Random(0).shuffle(pairs)
held_out, training = pairs[:40], pairs[40:]
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).train()


def collate(pairs):
    return [dict(tokenizer(list(texts), padding=True, return_tensors="pt")) for texts in zip(*pairs, strict=True)]


def embed(model, tokens):
    words = model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
    return functional.normalize(words.sum(1))


def encode(model, batch):
    return [embed(model, tokens) for tokens in batch]


def loss_fn(model, encoded):
    codes, descriptions = encoded
    scores, own = 20 * codes @ descriptions.T, torch.arange(len(codes), device=codes.device)
    accuracy = (scores.argmax(1) == own).float().mean()
    return steadystep.Loss(functional.cross_entropy(scores, own), metrics={"accuracy": accuracy})


def found_among_all(model, batch):
    """Whether a code's nearest description in the whole catalogue is its own."""
    codes, own = encode(model, batch)
    catalogue = embed(model, {name: one.to(run.device) for name, one in collate(pairs)[1].items()})
    nearest = catalogue[(codes @ catalogue.T).argmax(1)]
    return {"found": ((nearest * own).sum(1) > 0.9999).float().mean()}


optimizer = torch.optim.AdamW(model.parameters())
run = steadystep.Run(model, optimizer, training, collate_fn=collate, max_grad_norm=1.0)
if run.is_main:
    print("before:", run.evaluate(held_out, found_among_all))
for step in run.train(loss_fn, encode=encode):
    if run.is_main and step.number % 5 == 0:
        print(f"step {step.number}: loss {step.loss:.3f}, accuracy {step.metrics['accuracy']:.2f}")
if run.is_main:
    print("after:", run.evaluate(held_out, found_among_all))
