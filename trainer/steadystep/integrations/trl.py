"""Steadystep in TRL's `SFTTrainer` and `DPOTrainer`."""

import contextlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
import trl
from torch import nn
from trl.trainer import dpo_trainer

from steadystep.integrations._core.patching import patched
from steadystep.integrations._core.reference_log_probs import with_reference_log_probs
from steadystep.integrations._core.trl_metrics import StepMetrics
from steadystep.integrations.transformers import Trainer
from steadystep.training.base.errors import Refusal
from steadystep.training.data.fetching import MicroBatch

__all__ = ["DPOTrainer", "SFTTrainer"]

_DEPENDS_ON_SIZE = "so the result would depend on the job's size"


class _TrlTrainer(Trainer):
    """What the two have in common."""

    _step_metrics: StepMetrics
    _in_step = False

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        with patched(self, _in_step=True):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:
            return super().compute_loss(model, inputs, *args, **kwargs)
        with self._step_metrics.set_aside() as own:
            result = super().compute_loss(model, inputs, *args, **kwargs)
        if self._is_filler:
            self._step_metrics.add(own, lambda _: 0, 0)
        else:
            self._step_metrics.add(own, lambda name: self._weight_of(name, inputs), self._tokens_in(inputs))
        return result

    def _weight_of(self, metric: str, inputs: Any) -> int:
        """How many things it is the mean over."""
        raise NotImplementedError

    def _tokens_in(self, inputs: Any) -> int:
        if "attention_mask" in inputs:
            return int(inputs["attention_mask"].sum())
        # Packed or padding-free: the padding poses as one more sequence, and its length depends on the split.
        sequences = (inputs["position_ids"].flatten() == 0).cumsum(0)
        real = sequences[inputs["input_ids"].flatten() != self._tokenizer.pad_token_id]
        return int(torch.isin(sequences, real).sum())

    def _check(self) -> None:
        super()._check()
        if self.aux_loss_enabled:
            raise Refusal(
                f"The experts' load-balancing loss compares the tokens of a micro-batch, {_DEPENDS_ON_SIZE}. "
                "Set router_aux_loss_coef=0."
            )

    def _more_state(self) -> dict[str, Any]:
        self._step_metrics = StepMetrics(self)
        return {"metrics": self._step_metrics}

    def _end_micro_batch(self) -> None:
        if self._fillers:
            super()._end_micro_batch()
            return
        self._step_metrics.gather()  # a peer that is lost after the vote would cost the steps since the checkpoint
        super()._end_micro_batch()
        self._step_metrics.commit()

    def _probe_loss(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
        with self._step_metrics.set_aside():
            return super()._probe_loss(micro_batch)


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """As the Transformers integration's `Trainer`. Its metrics and its token count are those of whole steps."""

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """TRL's loss is a mean over tokens even with a model for which the Trainer counts none."""
        counted = super()._get_num_items_in_batch(batch_samples, device)
        return sum(map(_targets, batch_samples)) if counted is None else counted

    def _weight_of(self, metric: str, inputs: Any) -> int:
        return _targets(inputs)

    def _check(self) -> None:
        super()._check()
        if self.padding_free and self._looks_across_samples():
            raise Refusal(
                f"With padding_free, this model lets a sample see those before it in the micro-batch, "
                f"{_DEPENDS_ON_SIZE}. Turn padding_free and packing off, or use an attention that keeps them apart."
            )

    def _looks_across_samples(self) -> bool:
        """Whether the loss of a second sample has a gradient in the first."""
        tokens, embedded = [1, 2, 3, 4], []
        samples = [{"input_ids": tokens, "labels": labels} for labels in ([-100] * len(tokens), tokens)]
        inputs = self._prepare_inputs(self.data_collator(samples))

        def watch(module: nn.Module, arguments: object, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.model.get_input_embeddings().register_forward_hook(watch))
            stack.enter_context(self.accelerator.autocast())
            stack.callback(self.model.train, self.model.training)
            loss = self.model.eval()(**inputs, use_cache=False, fused_lm_head=True).loss
        gradient = torch.autograd.grad(loss, embedded[0])[0].float().abs()
        return bool(gradient[0, : len(tokens)].max() > 1e-6 * gradient.max())


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):
    """As `SFTTrainer`. It also keeps a synced reference model, and precomputed log-probabilities."""

    _chosen_per_pair = 1.0  # tokens, in the whole step

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if batches and "sft" in self.loss_types:
            fillers = self._session.feed.fillers(self._session.steps_done + 1)
            own = [_halves(batch)[0] for batch, is_filler in zip(batches, fillers, strict=True) if not is_filler]
            counts = torch.tensor([sum(int(one.sum()) for one in own), sum(map(len, own))], device=self.args.device)
            tokens, pairs = self.accelerator.reduce(counts, "sum").tolist()
            self._chosen_per_pair = max(tokens, 1) / pairs
        return batches, items

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:
            return super().compute_loss(model, inputs, *args, **kwargs)
        stock = dpo_trainer.disable_gradient_checkpointing

        @contextlib.contextmanager
        def reference_pass(*arguments: Any) -> Iterator[None]:
            # TRL turns the adapters off and freezes them meanwhile. A save at a peer's loss would keep them so.
            with self._session.unsaved(), stock(*arguments):
                yield

        with (
            patched(dpo_trainer, disable_gradient_checkpointing=reference_pass),
            patched(self, loss_weights=self._loss_weights_for(inputs)),
        ):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _loss_weights_for(self, inputs: Any) -> list[float]:
        """A micro-batch weighs by its pairs, but the term `sft` is a mean over the chosen tokens."""
        weights: list[float] = self.loss_weights
        if "sft" not in self.loss_types or not self.model.training:
            return weights
        chosen, _ = _halves(inputs)
        share = int(chosen.sum()) / len(chosen) / self._chosen_per_pair
        return [one * (share if kind == "sft" else 1) for kind, one in zip(self.loss_types, weights, strict=True)]

    def _weight_of(self, metric: str, inputs: Any) -> int:
        chosen, rejected = _halves(inputs)
        over_tokens = {
            "entropy": (chosen, rejected),
            "mean_token_accuracy": (chosen,),
            "logits/chosen": (chosen,),
            "logits/rejected": (rejected,),
        }
        return sum(int(one.sum()) for one in over_tokens[metric]) if metric in over_tokens else len(chosen)

    def _check(self) -> None:
        super()._check()
        if sorting := [kind for kind in self.loss_types if kind.startswith("aot")]:
            raise Refusal(f"The loss_type {sorting[0]} sorts the samples of a micro-batch, {_DEPENDS_ON_SIZE}.")
        if self.use_weighting and "sft" in self.loss_types:
            raise Refusal(
                f"With use_weighting, the loss_type sft mixes the samples of a micro-batch, {_DEPENDS_ON_SIZE}."
            )

    def _updaters(self) -> list[Any]:
        return [one for one in self.callback_handler.callbacks if isinstance(one, trl.SyncRefModelCallback)]

    def _more_state(self) -> dict[str, Any]:
        """A reference model that never changes is built by the script in each launch."""
        is_synced = self.ref_model is not None and self._updaters()
        synced = {"ref_model": self.accelerator.unwrap_model(self.ref_model)} if is_synced else {}
        return super()._more_state() | synced

    def _probe_loss(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
        with patched(self, _chosen_per_pair=1.0):  # the same in every launch
            return super()._probe_loss(micro_batch)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if not isinstance(dataset, Sized):
            return super()._precompute_ref_logps(dataset, name, batch_size)  # which refuses a stream
        return with_reference_log_probs(self, dataset, batch_size)


def _targets(inputs: Any) -> int:
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return int((labels != -100).sum())


def _halves(inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Which tokens are predicted, of the chosen completions and of the rejected."""
    chosen, rejected = inputs["completion_mask"][..., 1:].chunk(2)
    return chosen, rejected
