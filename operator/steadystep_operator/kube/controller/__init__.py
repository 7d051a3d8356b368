"""One reconcile of one job: observe, decide, save, act."""
