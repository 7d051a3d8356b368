"""A language model on lines of different lengths: batches are padded, and the loss is weighed by token.

The text is Python's own help pages, so it needs no download.
"""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import steadystep

CONTEXT, WIDTH, PADDING = 64, 48, 256


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(PADDING + 1, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, PADDING + 1)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens):
        length = tokens.shape[1]
        causal = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        return self.head(self.layer(self.tokens(tokens) + self.positions.weight[:length], causal, is_causal=True))


def collate(lines):
    return pad_sequence([torch.tensor(list(line)) for line in lines], batch_first=True, padding_value=PADDING)


def loss_fn(model, tokens):
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    summed = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum")
    return summed, (targets != PADDING).sum()  # with a count, every token weighs the same however a step is split


lines = [line.strip().encode()[: CONTEXT + 1] for text in topics.values() for line in text.splitlines()]
lines = [line for line in lines if len(line) > 1]
held_out = lines[::50]
training = [line for number, line in enumerate(lines) if number % 50]

torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(
    [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
)

run = steadystep.Run(model, optimizer, training, collate_fn=collate, max_grad_norm=1.0)
for step in run.train(loss_fn):
    if step.number % 20 == 0:
        metrics = run.evaluate(held_out, lambda model, tokens: {"loss": loss_fn(model, tokens)})
        if run.is_main:
            print(f"step {step.number}: {metrics}")
