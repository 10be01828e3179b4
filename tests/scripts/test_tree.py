"""How the inner state of what is attached becomes bytes."""

import collections

import numpy
import pytest
import torch
from torch import nn

from regatta._loop import tree
from regatta._loop.errors import describe_failure


def test_inner_state_keeps_every_type():
    layer = nn.BatchNorm1d(2).state_dict()
    state = {
        3: collections.Counter({10: 2}),
        (1, "a"): [
            None,
            True,
            2**70,
            float("-inf"),
            "é",
            b"\xff",
            {1, 2},
            torch.Size([2]),
            torch.bfloat16,
        ],
        "window": collections.deque([1.5], maxlen=4),
        "lists": collections.defaultdict(list, a=[1]),
        "scalar": numpy.float32(0.1),
    }
    tensors = [
        torch.randn(3, 2).bfloat16().T,
        torch.zeros(0),
        torch.tensor(7),
        numpy.eye(2, dtype="int16"),
    ]
    back, back_tensors, back_layer = tree.decode(
        tree.encode([state, tensors, layer], "it"), torch.device("cpu")
    )
    assert repr(back) == repr(state)
    torch.testing.assert_close(back_tensors, tensors, rtol=0, atol=0)
    assert type(back_layer) is type(layer) and back_layer._metadata == layer._metadata


def test_the_keys_of_attached_state_stay_at_a_site():
    state = {"Ada": print}
    with pytest.raises(ValueError, match="cannot be stored") as raised:
        tree.encode(state, "it")
    failure = describe_failure(raised.value)
    assert "Ada" in failure.text and "Ada" not in f"{failure.bare_text}{failure.bare_traceback}"
