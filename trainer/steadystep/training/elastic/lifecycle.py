"""The states of a worker in its job, and the moves between them. Pure."""

from enum import Enum, auto


class State(Enum):
    WAITING = auto()  # for a seat: it is new, or has parted from its group at an agreed step
    FORMING = auto()  # meeting its peers, and levelling its state with theirs
    TRAINING = auto()
    HOLDING = auto()  # at the step that its generation was not to go beyond
    BROKEN = auto()  # its group ended early
    FINISHED = auto()
    LEFT = auto()


# Any state may also become BROKEN: under Relaunch a second thread gives the group up, whatever the first is doing.
_NEXT = {
    State.WAITING: {State.FORMING, State.HOLDING, State.LEFT},
    State.FORMING: {State.TRAINING},
    State.TRAINING: {State.WAITING, State.FINISHED},
    State.HOLDING: {State.FORMING, State.LEFT},
    State.BROKEN: {State.FORMING, State.LEFT},
}


class Lifecycle:
    """The state that a worker is in. A move that the protocol does not have is a bug, and raises."""

    def __init__(self) -> None:
        self.state = State.WAITING

    def enter(self, state: State) -> None:
        if state is not State.BROKEN and state not in _NEXT.get(self.state, ()):
            raise RuntimeError(f"A worker cannot go from {self.state.name} to {state.name}.")
        self.state = state
