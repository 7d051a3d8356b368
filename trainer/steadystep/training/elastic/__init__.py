"""What any loop needs in order to be resized: the lifecycle of a worker, the step transaction, state sync."""
