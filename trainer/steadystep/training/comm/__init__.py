"""A process group whose waits can be given up, and the small collectives that keep workers agreed."""
