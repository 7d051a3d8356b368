"""From a loss to new weights: the update, its learning rate and loss scale, and the adaptive batch."""
