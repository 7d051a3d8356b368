"""A tiny GPT-2 under the Transformers Trainer, on lines of Python's help pages. Batches are padded."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from steadystep.integrations.transformers import Trainer  # in place of transformers.Trainer


def collate(examples):
    tokens = [torch.tensor(example["input_ids"]) for example in examples]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(line) for line in tokens], batch_first=True),
        "labels": pad_sequence(tokens, batch_first=True, padding_value=-100),
    }


lines = [line.strip().encode()[:48] for text in topics.values() for line in text.splitlines()]
dataset = [{"input_ids": list(line)} for line in lines if len(line) > 1][:290]

torch.manual_seed(0)
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # its masks would depend on the split
shape = {"vocab_size": 256, "n_positions": 48, "n_embd": 32, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0))

arguments = TrainingArguments(
    output_dir=str(Path(os.environ.get("STEADYSTEP_OUTPUT_DIR", "output"), "trainer")),
    save_strategy="no",  # the job makes its own checkpoints
    logging_steps=12,
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
trainer = Trainer(model=model, args=arguments, train_dataset=dataset, data_collator=collate)
trainer.train()
trainer.save_model()
