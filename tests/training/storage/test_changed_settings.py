"""Where it cannot be told whose a setting is. The rest is in test_branching.py."""

import pytest
import torch

from steadystep.training.state.training_state import TrainingState
from steadystep.training.storage.changed_settings import take_up_settings

pytestmark = pytest.mark.unit


def state_of(weight_decay):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), weight_decay=weight_decay)
    return TrainingState(model, optimizer, {"optimizer": optimizer}, {})


@pytest.mark.parametrize(
    ("is_recorded", "taken", "words"),
    [(True, 0.5, "goes on with the script's weight_decay"), (False, 0.2, "keeps its source's weight_decay")],
)
def test_the_setting_is_named(is_recorded, taken, words):
    snapshot, said = state_of(0.1).snapshot(copy_tensors=True), []
    (group,) = snapshot["parts"]["optimizer"]["param_groups"]
    group["weight_decay"] = 0.2
    if not is_recorded:
        del snapshot["first_settings"]

    take_up_settings(snapshot, state_of(0.5).rescheduler, 4, lambda _, text: said.append(text), is_adaptive=False)

    assert (group["weight_decay"], [words in text for text in said]) == (taken, [True])
