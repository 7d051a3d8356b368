"""One per pod: starts a process for each GPU and answers the coordinator."""
