"""What membership is decided from, and the decision itself."""

from dataclasses import dataclass

from steadystep.contract.messages import PROTOCOL_VERSION, Cause, Exit, Report


@dataclass(frozen=True)
class Roster:
    """A generation without its addresses. Save it before announcing it: it is all that a restart needs."""

    number: int = 0
    members: tuple[str, ...] = ()  # the main worker's first, then the nearest to it
    leavers: tuple[str, ...] = ()  # of the generation before; they finish their step
    size: int = 0  # the target's, when this was issued
    cause: Cause = "start"
    revoked: int = 0
    halt: bool = False
    hold_after: int | None = None
    max_micro_batch_size: int | None = None


@dataclass(frozen=True)
class Target:
    """What the job's owner wants the next roster to be."""

    size: int  # members granted; 0 checkpoints and pauses
    minimum: int
    max_micro_batch_size: int | None = None
    hold_after: int | None = None  # stand still after this step, for a resize at an exact step
    cause: Cause | None = None  # why the owner is changing the members, if not for a scale or a drain


@dataclass(frozen=True)
class Member:
    """A replica, with what its agent has said."""

    name: str
    report: Report | None = None  # None until its agent has answered
    wanted: bool = True
    lost: bool = False  # it ended or fell silent
    has_waited: bool = False  # long enough for slower joiners, which it does so that one scale is usually one resize
    domain: tuple[str, ...] = ()  # where it is, widest first: such as zone, rack, host
    protocol: int = PROTOCOL_VERSION  # known even if its reports cannot be read
    has_seat: bool = False  # on the roster that it was observed with

    @property
    def running(self) -> bool:
        return not self.lost and self.exit is None

    @property
    def exit(self) -> Exit | None:
        return self.report.exit if self.report else None

    def in_phase(self, *phases: str) -> bool:
        return self.report is not None and self.report.phase in phases

    @property
    def active(self) -> bool:
        """Whether it can still take part in a generation."""
        return self.running and not self.in_phase("finished", "left")

    @property
    def stopping(self) -> bool:
        return self.report is not None and self.report.stopping

    @property
    def willing(self) -> bool:
        return self.active and self.wanted and not self.stopping

    @property
    def holds_state(self) -> bool:
        return self.report is not None and self.report.holds_state

    @property
    def is_preloading(self) -> bool:
        return self.report is not None and self.report.preloading

    @property
    def generation(self) -> int:
        return self.report.generation if self.report else 0
