import pytest

from steadystep.training.elastic.lifecycle import Lifecycle, State

pytestmark = pytest.mark.unit


def after(moves):
    lifecycle = Lifecycle()
    for name in moves.split():
        lifecycle.enter(State[name])
    return lifecycle


@pytest.mark.parametrize(
    "moves",
    [
        pytest.param("FORMING TRAINING FINISHED", id="a plain run"),
        pytest.param("FORMING TRAINING WAITING FORMING TRAINING FINISHED", id="a resize"),
        pytest.param("FORMING TRAINING WAITING HOLDING FORMING TRAINING", id="a resize at a planned step"),
        pytest.param("FORMING TRAINING WAITING LEFT", id="a shrink"),
        pytest.param("FORMING BROKEN FORMING TRAINING BROKEN LEFT", id="lost peers"),
        pytest.param("FORMING TRAINING FINISHED BROKEN LEFT", id="a peer lost below a framework's loop"),
        pytest.param("LEFT", id="a stop before the first generation"),
    ],
)
def test_the_protocols_paths_are_open(moves):
    assert after(moves).state.name == moves.split()[-1]


@pytest.mark.parametrize(
    ("moves", "refused"),
    [
        pytest.param("", "TRAINING", id="training without the job's state"),
        pytest.param("FORMING TRAINING BROKEN", "FINISHED", id="finishing without its peers"),
        pytest.param("FORMING TRAINING", "LEFT", id="leaving while peers wait in its group"),
        pytest.param("FORMING TRAINING FINISHED", "FORMING", id="joining after the end"),
        pytest.param("LEFT", "FORMING", id="coming back"),
    ],
)
def test_any_other_move_is_named_and_changes_nothing(moves, refused):
    lifecycle = after(moves)
    before = lifecycle.state
    with pytest.raises(RuntimeError, match=f"from {before.name} to {refused}"):
        lifecycle.enter(State[refused])
    assert lifecycle.state is before
