import json
import math
from collections import Counter, OrderedDict

import pytest
import torch

from steadystep.training.state.serialization import flatten_state, unflatten_state

pytestmark = pytest.mark.unit


def test_all_that_a_state_may_hold_comes_back_through_json_with_its_types():
    tied, weights = torch.ones(2, 3), torch.nn.BatchNorm1d(2).state_dict()
    plain = {
        7: [None, True, 2**70, 0.1, -math.inf, 1 + 2j, "tensor", b"\xff", ["tensor", "name", False]],
        ("a", 1): ({3}, torch.Size([2]), torch.bfloat16, torch.device("cpu"), Counter({5: 2}), OrderedDict(b=1, a=2)),
    }
    outline, tensors = flatten_state(
        {"plain": plain, "tied": [tied, tied.detach()], "sparse": tied.to_sparse(), "m": weights}
    )

    back = unflatten_state(json.loads(json.dumps(outline)), tensors)
    assert repr(back["plain"]) == repr(plain)
    assert back["tied"][0] is back["tied"][1]
    assert back["sparse"].is_sparse
    assert (list(back["m"]), back["m"]._metadata) == (list(weights), weights._metadata)
