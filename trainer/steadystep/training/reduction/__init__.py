"""The two ways of summing gradients over workers: quickly, or in a fixed order."""
