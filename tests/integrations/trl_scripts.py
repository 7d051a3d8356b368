"""Scripts that train a tiny model with TRL. The env variable SCRIPT says which one to run, and how."""

import copy
import itertools
import json
import os
import random
import re
import signal
import time
from pathlib import Path
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from steadystep.contract.order import EpochOrder
from steadystep.integrations import transformers as our_transformers
from steadystep.integrations import trl as ours

script = json.loads(os.environ["SCRIPT"])
notes, rank = Path(script["notes"]), int(os.environ.get("RANK", 0))
WORDS = ["<end>", "<pad>", "user", "assistant", *"abcdefghijklmnopqrst"]
CHAT = (
    "{% for one in messages %}{{ one.role }} {{ one.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
datasets.disable_progress_bars()


def note(kind, **fields):
    with (notes / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps(fields) + "\n")


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT, **special)


def make_model(kind="llama", **more):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=0, **sizes, **more)
    return transformers.AutoModelForCausalLM.from_config(config)


def make_dataset(kind, rows=22):
    draw = random.Random(0)

    def turn(role):
        return [{"role": role, "content": " ".join(draw.choices(WORDS[4:], k=draw.randint(1, 9)))}]

    answers = ["completion"] if kind == "SFT" else ["chosen", "rejected"]
    return datasets.Dataset.from_list(
        [{"prompt": turn("user")} | {name: turn("assistant") for name in answers} for _ in range(rows)]
    )


def make_trainer(trainer_class, kind, model=None, *, lora=False, **settings):
    model = model or make_model()
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "logging_steps": 2}
    exact = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.5, "pad_to_multiple_of": 8}
    arguments = getattr(trl, f"{kind}Config")(notes / "trainer", **quiet | exact | settings)
    more = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")} if lora else {}
    if kind == "DPO" and not lora and not arguments.precompute_ref_log_probs:
        more["ref_model"] = copy.deepcopy(model)
    data = {"train_dataset": make_dataset(kind, script.get("rows", 22)), "processing_class": make_tokenizer()}
    data |= {"eval_dataset": make_dataset(kind, 12)} if "eval_steps" in settings else {}
    return trainer_class(model, args=arguments, **data, **more)


class JobsOrder:
    def __init__(self, samples):
        self._samples, self._epochs = samples, itertools.count(1)

    def __len__(self):
        return self._samples

    def __iter__(self):
        yield from EpochOrder(self._samples, 0, next(self._epochs))


def stock():
    """On one process, with a step in one batch."""

    class Ordered(getattr(trl, f"{script['kind']}Trainer")):
        def _get_train_sampler(self, *_):
            return JobsOrder(len(self.train_dataset))

    lengths = {"per_device_train_batch_size": script["batch"], "max_steps": script["steps"]}
    trainer = make_trainer(Ordered, script["kind"], **script["settings"], **lengths)
    trainer.train()
    torch.save(trainer.model.state_dict(), notes.parent / "output/model.pt")
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]] if script["kind"] == "SFT" else None
    note("history", logs=trainer.state.log_history, lengths=lengths)


def elastic():
    class Noted(getattr(ours, f"{script['kind']}Trainer")):
        def compute_ref_log_probs(self, model, inputs):
            note("precomputed", pairs=len(inputs["input_ids"]) // 2)
            return super().compute_ref_log_probs(model, inputs)

    def kill(layer, _):
        """In the step's second micro-batch, and if there is one, while the others are in the reference's pass."""
        in_reference_pass = not torch.is_grad_enabled()
        is_due = trainer.state.global_step + 1 == script["kill_in"] and trainer.accelerator.sync_gradients
        marker = notes / f"kill-{rank}"
        if is_due and in_reference_pass == script.get("in_reference_pass", False) and not marker.exists():
            marker.touch()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(in_reference_pass)  # stands for a large model

    # A folder for each replica, as with object storage.
    with mock.patch.dict(os.environ, STEADYSTEP_OUTPUT_DIR=str(notes / str(os.getppid()))):
        trainer = make_trainer(Noted, script["kind"], **script["settings"])
    trainer.model.get_input_embeddings().register_forward_pre_hook(kill)
    trainer.train()
    if rank == 0:
        note("history", logs=trainer.state.log_history, recomputes=trainer.model.is_gradient_checkpointing)


def mixed_in():
    class Mine(our_transformers.Trainer, trl.SFTTrainer):
        pass

    make_trainer(Mine, "SFT", max_steps=2).train()


def refused():
    experts = make_model("mixtral", num_local_experts=2, num_experts_per_tok=1)
    for trainer in (
        make_trainer(ours.DPOTrainer, "DPO", loss_type=["sigmoid", "aot"]),
        make_trainer(ours.DPOTrainer, "DPO", loss_type=["sigmoid", "sft"], use_weighting=True),
        make_trainer(ours.SFTTrainer, "SFT", experts),
        make_trainer(ours.SFTTrainer, "SFT", make_model("bloom"), padding_free=True, max_length=None),
    ):
        try:
            trainer.train()
        except ValueError as refusal:
            note("refusals", text=str(refusal))


def from_the_manual():
    make_model().save_pretrained(folder := notes / f"model-{rank}")
    make_tokenizer().save_pretrained(folder)
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
    (snippet,) = re.findall(rf"```python\n([^`]*import {script['kind']}Trainer[^`]*)```", page)
    assert len(snippet.splitlines()) <= 10
    snippet = snippet.replace("Config(output,", "Config(output, use_cpu=True,")
    exec(snippet, {"model": str(folder), "dataset": make_dataset(script["kind"])})


globals()[script["name"]]()
