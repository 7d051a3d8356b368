"""A loss over the whole step, by gradient caching.

Each micro-batch is encoded, and all workers gather what came of it. The loss gives a gradient for each encoding. Each
micro-batch is then encoded again, with the same random numbers, and that gradient is passed back through it.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from steadystep.training.base.errors import Refusal
from steadystep.training.data.fetching import MicroBatch
from steadystep.training.elastic.context import LoopContext
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.loop.encodings import Encoding, WholeStep
from steadystep.training.optim.losses import BatchLoss
from steadystep.training.reduction.base import Reduction
from steadystep.training.reduction.buffers import Buffers

OfBatch = Callable[[Any], Any]

_CHECK_INTERVAL = 32  # steps between two that compare the passes


class GradientCache:
    """For each step: `encode`, `gather` and `backward`."""

    def __init__(self, context: LoopContext, buffers: Buffers, encode: OfBatch, loss_fn: OfBatch) -> None:
        self._context, self._buffers, self._encode, self._loss_fn = context, buffers, encode, loss_fn
        self._parts: list[tuple[range, MicroBatch, Encoding | None]] = []
        self._has_graph = self._is_whole = self._has_checked = False
        self._whole: WholeStep | None = None

    def encoding_of(self, micro_batch: MicroBatch) -> Encoding:
        """Of a copy, since `encode` may change what it is given."""
        batch = self._context.compute.place(copy.deepcopy(micro_batch.batch))
        return Encoding.of(self._encode(batch), micro_batch.size)

    def encode(self, step: StepTransaction, micro_batches: Sequence[range], take: Callable[[], MicroBatch]) -> None:
        # A single micro-batch needs no second pass, unless buffers that its graph refers to are put back.
        self._parts, self._has_graph = [], len(micro_batches) == 1 and not self._buffers.slots
        try:
            for offsets in micro_batches:
                micro_batch = take()
                step.begin_micro_batch(offsets.start, micro_batch.indexes)
                encoding = self.encoding_of(micro_batch) if micro_batch.size else None
                encoding = encoding.detached() if encoding and not self._has_graph else encoding
                self._parts.append((offsets, micro_batch, encoding))
                if self._context.options.experiment.bitwise:
                    self._buffers.restore()
            self._is_whole = True
        except torch.OutOfMemoryError:
            self._parts, self._is_whole = [], False
        self._buffers.restore()

    def gather(self, step: StepTransaction) -> None:
        """Collective."""
        own = [encoding for *_, encoding in self._parts if encoding] if self._is_whole else None
        self._whole = WholeStep.gather(own, step.group, self._context.device)

    def backward(self, step: StepTransaction, reduction: Reduction) -> bool:
        """False if memory ran out. If a peer's did, this gives no gradient, and the step will be redone."""
        parts, whole, self._parts, self._whole = self._parts, self._whole, [], None
        loss = self._differentiate(step, whole, is_first=bool(parts) and not parts[0][0].start)
        try:
            for offsets, micro_batch, first in parts:
                step.begin_micro_batch(offsets.start, micro_batch.indexes)
                own = BatchLoss.of_nothing() if offsets.start else loss  # it is counted once
                step.weigh(own.total, own.over, 1)
                step.add_metrics(own.metrics)
                encoding = self._again(step, micro_batch, first) if whole and first and not self._has_graph else first
                surrogate = whole.surrogate(encoding) if whole else torch.zeros(())
                reduction.backward(surrogate, last=offsets is parts[-1][0])
        except torch.OutOfMemoryError:
            return False
        return self._is_whole

    def _differentiate(self, step: StepTransaction, whole: WholeStep | None, *, is_first: bool) -> BatchLoss:
        """Every worker works out the same."""
        if not (whole and whole.samples):
            return BatchLoss.of_nothing()
        step.begin_micro_batch(step.span.size, ())
        direct = [one for one in self._context.state.parameters if one.requires_grad and is_first]
        try:
            loss = BatchLoss.of(self._loss_fn(whole.encoded), whole.samples)
            whole.differentiate(step.weigh(loss.total, loss.over, self._context.updater.loss_scale), direct)
        except torch.OutOfMemoryError:
            raise Refusal(
                f"Out of memory in step {step.number}, in the loss function, which is given all {whole.samples} "
                "samples at once. Let `encode` return less, or lower the global batch size."
            ) from None
        self._buffers.set_changes_aside()
        return BatchLoss(loss.total.detach(), loss.over, loss.metrics)

    def _again(self, step: StepTransaction, micro_batch: MicroBatch, first: Encoding) -> Encoding:
        second = self.encoding_of(micro_batch)
        if self._context.options.verifies and not (self._has_checked and step.number % _CHECK_INTERVAL):
            self._has_checked = True
            types = [one.dtype for one in first.tensors if one.is_floating_point()]
            coarsest = max(torch.finfo(one).eps for one in (*types, self._context.compute.dtype or torch.float32))
            if first.distance_to(second) > coarsest**0.5:
                raise Refusal(
                    f"In step {step.number}, encode gave two results for the same samples, so the gradient would be "
                    "wrong. It is called twice for each micro-batch: draw only from the global generators of torch, "
                    "numpy or random, and keep nothing from one call to the next."
                )
        return second
