"""How long the parts of a job wait for each other. docs/architecture.md says why they are in this order."""

from pydantic import PositiveFloat

from steadystep.contract.model import JsonModel


class Timeouts(JsonModel):
    """In seconds."""

    heartbeat: PositiveFloat = 1.0
    rescue: PositiveFloat = 5.0  # times its rank + 1: a worker that waits for a new generation saves by itself
    silence: PositiveFloat = 10.0  # a silent agent or a suspended process is lost
    slow_joiner: PositiveFloat = 30.0  # a joiner that is ready stops waiting for slower ones
    step: PositiveFloat = 60.0  # no step is overdue sooner, however quick the others were
    rendezvous: PositiveFloat = 120.0
    hang: PositiveFloat = 300.0  # a running process that sends no heartbeat is killed
    first_step: PositiveFloat = 1200.0  # nor is a group's first, which may have to compile
    collective: PositiveFloat = 3600.0  # long, so that a slow loop body is no fault
