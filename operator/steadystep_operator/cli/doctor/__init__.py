"""The parts of `steadystep doctor`. What needs torch runs in other processes: steadystep.workloads.doctor."""
