"""The ways in which training is cut short."""


class Refusal(ValueError):
    """The script or its settings are wrong in a way that trying again cannot mend."""


class GroupBroken(RuntimeError):
    """A peer is gone, or the coordinator has revoked this generation."""


class Fenced(RuntimeError):
    """Another writer has taken over the output folder."""
