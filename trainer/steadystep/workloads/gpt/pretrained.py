"""Fine-tunes a Hugging Face causal language model."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from steadystep.store import ObjectPath, locate
from steadystep.workloads.gpt.corpus.finding import Corpus
from steadystep.workloads.gpt.corpus.packing import Encoding, as_tokens
from steadystep.workloads.gpt.corpus.split import split_corpus
from steadystep.workloads.gpt.options import InputError, Options
from steadystep.workloads.gpt.training import train


def fine_tune(options: Options, corpus: Corpus) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a stream's readers are forked
    transformers.logging.disable_progress_bar()
    tokenizer, model = _load(str(options.model))
    longest = getattr(model.config, "max_position_embeddings", None) or options.context
    if options.context > longest:
        raise InputError(f"--context {options.context} is more than the {longest} tokens that {options.model} takes")
    split = split_corpus(corpus, _encoding(tokenizer), options.context)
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
        _save(model, tokenizer, Path(output, "pretrained"))


def _load(name: str) -> tuple[Any, Any]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"--model {name} cannot be loaded as a causal language model: {reason:.300}") from None


def _logits(model: nn.Module, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits


def _encoding(tokenizer: Any) -> Encoding:
    """Each document ends with the end-of-text token. One that a document spells out stays plain text."""
    return as_tokens(
        lambda text: tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False),
        tokenizer.eos_token_id,
    )


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    """Whole or not at all."""
    draft = folder.with_name(f".{folder.name}")
    shutil.rmtree(draft, ignore_errors=True)
    model.save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
    print(f"The fine-tuned model is in {folder}", flush=True)
