"""Prints the number and the start time of the pod's training process: the one child of the agent, process 1."""

import contextlib
from pathlib import Path

for path in Path("/proc").glob("[0-9]*/stat"):
    with contextlib.suppress(OSError):
        fields = path.read_text().rpartition(")")[2].split()
        if fields[0] != "Z" and fields[1] == "1":
            print(path.parent.name, fields[19])
