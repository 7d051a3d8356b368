"""The ways in which training is cut short."""


class Refusal(ValueError):
    """The script or its settings are wrong in a way that trying again cannot mend."""


class TurnedAway(Refusal):
    """This worker differs from those that it was to join."""


class NoGpu(Refusal):
    """This worker was given a GPU, and cannot use it."""

    def __init__(self, message: str, *, on_any_node: bool) -> None:
        super().__init__(message)
        self.on_any_node = on_any_node


class GroupBroken(RuntimeError):
    """A peer is gone, or the coordinator has revoked this generation."""


class LeftAlone(GroupBroken):
    """Some workers have left the loop, by a break or an exception, and others have not."""


class Fenced(RuntimeError):
    """Another writer has taken over the output folder."""
