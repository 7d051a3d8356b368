"""The training loop behind `steadystep.Run`."""
