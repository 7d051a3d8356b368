"""The library's own loop: micro-batches, forward and backward, evaluation."""
