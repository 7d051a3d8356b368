"""Fine-tunes a Hugging Face causal language model."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steadystep.store import ObjectPath, locate
from steadystep.workloads.gpt.corpus.chats import split_chats
from steadystep.workloads.gpt.corpus.finding import Corpus
from steadystep.workloads.gpt.corpus.packing import Encoding, as_tokens
from steadystep.workloads.gpt.corpus.split import split_corpus
from steadystep.workloads.gpt.options import CHAT_CONTEXT, InputError, Options
from steadystep.workloads.gpt.training import is_fully_sharded, seed_weights, train


def fine_tune(options: Options, corpus: Corpus, *, of_chats: bool = False) -> None:
    if is_fully_sharded():
        raise InputError("--model does not go with sharding Full, under which it could not be saved. Use Optimizer")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a stream's readers are forked
    transformers.logging.disable_progress_bar()
    tokenizer, model = _load(str(options.model))
    longest = getattr(model.config, "max_position_embeddings", None) or options.context
    if of_chats and options.context == CHAT_CONTEXT:
        options = dataclasses.replace(options, context=min(CHAT_CONTEXT, longest))
    if options.context > longest:
        raise InputError(f"--context {options.context} is more than the {longest} tokens that {options.model} takes")
    if not of_chats:
        split = split_corpus(corpus, _encoding(tokenizer), options.context)
    elif tokenizer.chat_template:
        split = split_chats(corpus, tokenizer, options.context)
    else:
        raise InputError(f"--model {options.model} has no chat template, which chats need; take its instruct variant")
    if options.lora:
        model = _with_adapters(model, options.lora, options)
    # Evaluation mode is the one switch that turns off every kind of dropout in every architecture.
    model.train(options.dropout > 0)
    dropouts = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
    if options.dropout and not dropouts:
        raise InputError(f"--dropout {options.dropout} would do nothing: {options.model} has no dropout layers")
    for layer in dropouts:
        layer.p = options.dropout

    output = os.environ.get("STEADYSTEP_OUTPUT_DIR") or options.output
    if output and isinstance(locate(output, "--output"), ObjectPath):
        raise InputError("--output: with --model, give a local folder, or run it as a job with object storage")
    if train(model, _logits, options, split) and output:
        if options.lora:
            _save("The adapter", Path(output, "adapter"), model)
            model = model.merge_and_unload()
        _save("The fine-tuned model", Path(output, "pretrained"), model, tokenizer)


def _load(name: str) -> tuple[Any, Any]:
    if Path(name, "adapter_config.json").is_file() and not Path(name, "tokenizer_config.json").is_file():
        raise InputError(f"--model {name} is an adapter alone; give the whole model, such as a run's `pretrained`")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"--model {name} cannot be loaded as a causal language model: {reason:.300}") from None


def _with_adapters(model: Any, rank: int, options: Options) -> Any:
    import peft

    if rank > (width := getattr(model.config, "hidden_size", rank)):
        raise InputError(f"--lora {rank} is more than the model's width, {width}")
    seed_weights(options)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        lora_dropout=options.dropout,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    return peft.get_peft_model(model, config)


def _logits(model: nn.Module, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits


def _encoding(tokenizer: Any) -> Encoding:
    """Each document ends with the end-of-text token. One that a document spells out stays plain text."""
    return as_tokens(
        lambda text: tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False),
        tokenizer.eos_token_id,
    )


def _save(what: str, folder: Path, *parts: Any) -> None:
    """Whole or not at all."""
    draft = folder.with_name(f".{folder.name}")
    shutil.rmtree(draft, ignore_errors=True)
    for part in parts:
        part.save_pretrained(draft)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
    print(f"{what} is in {folder}", flush=True)
