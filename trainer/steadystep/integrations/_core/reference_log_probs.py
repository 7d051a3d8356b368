"""DPO's `precompute_ref_log_probs`, computed once for a run.

TRL passes them on in the main process's dataset cache, which other pods do not see and a later launch may not find.
"""

import hashlib
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch.utils.data import DataLoader

from steadystep.contract import env

_TOKEN_COLUMNS = ["prompt_ids", "chosen_ids", "rejected_ids"]


def with_reference_log_probs(trainer: Any, dataset: Any, batch_size: int) -> Any:
    """Collective. The processes need not share a folder: it is enough that one of them finds the file."""
    accelerator = trainer.accelerator
    (digest,) = broadcast_object_list([_digest(trainer, dataset) if accelerator.is_main_process else None])
    path = Path(os.environ.get(env.OUTPUT_DIR, trainer.args.output_dir), "reference-log-probs", f"{digest}.npy")
    stored = _read(path)
    if any(found := gather_object([stored is not None])):
        (values,) = broadcast_object_list([stored], found.index(True))
    else:
        values = _compute(trainer, dataset, batch_size)
    if stored is None and accelerator.is_local_main_process:
        _write(path, values)
    return dataset.add_column("ref_chosen_logps", values[0]).add_column("ref_rejected_logps", values[1])


def _digest(trainer: Any, dataset: Any) -> str:
    """Of all that the values depend on. A dataset's own fingerprint changes with the process that prepared it."""
    args = trainer.args
    settings = (args.max_length, args.truncation_mode, args.ld_alpha, args.bf16, args.fp16)
    digest = hashlib.sha256(repr((trainer._precompute_model_hash, type(trainer.data_collator), settings)).encode())
    for table in dataset.select_columns(_TOKEN_COLUMNS).with_format("arrow").iter(1000):
        for column in table.columns:
            rows = column.combine_chunks()
            for numbers in (rows.value_lengths(), rows.flatten()):
                digest.update(np.asarray(numbers, dtype=np.int64).tobytes())
    return digest.hexdigest()[:32]


def _compute(trainer: Any, dataset: Any, batch_size: int) -> np.ndarray:
    """The processes take turns at batches that are the same at any size."""
    accelerator, rows = trainer.accelerator, range(len(dataset))
    starts = rows[::batch_size][accelerator.process_index :: accelerator.num_processes]
    batches = [list(rows[start : start + batch_size]) for start in starts]
    workers = trainer.args.dataloader_num_workers
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=trainer.data_collator, num_workers=workers)
    model, own = trainer.model if trainer.ref_model is None else trainer.ref_model, []
    for start, batch in zip(starts, loader, strict=True):
        pair = trainer.compute_ref_log_probs(model, trainer._prepare_inputs(batch))
        own.append((start, torch.stack(pair).float().cpu().numpy()))
    return np.concatenate([values for _, values in sorted(gather_object(own), key=lambda one: one[0])], axis=1)


def _read(path: Path) -> np.ndarray | None:
    try:
        return np.asarray(np.load(path))
    except (OSError, ValueError, EOFError):
        return None


def _write(path: Path, values: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.npy")
    np.save(unfinished, values)
    unfinished.replace(path)
