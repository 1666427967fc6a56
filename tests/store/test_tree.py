import json
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file

from steadyrun.errors import BadInput
from steadyrun.store import tensor_file, tree

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
NUMPY_TYPES = st.sampled_from(["?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8"])
KEYS = st.sampled_from([1, "1", "a/b", "a", "b", None, (1, "x"), b"k", 1.5, "é"])


@st.composite
def tensors(draw):
    """Any bits, NaNs among them, of any type that can be saved; some of them transposed."""
    dtype, shape = draw(st.sampled_from([*tensor_file.DTYPES.values()])), draw(SHAPES)
    count = torch.Size(shape).numel() * dtype.itemsize
    content = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 256, count + 8, np.uint8)
    content %= 2 if dtype == torch.bool else 255
    tensor = torch.from_numpy(content).view(dtype)[: torch.Size(shape).numel()].reshape(shape)
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


def containers(inner):
    items = st.lists(inner, max_size=3)
    queues = st.builds(deque, items, st.sampled_from([None, 3]))
    return items | items.map(tuple) | queues | st.dictionaries(KEYS, inner, max_size=4)


LEAVES = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(),
    st.sampled_from(["", "tensor", "\udc80\n"]),
    st.sets(KEYS) | st.frozensets(KEYS),
    arrays.arrays(NUMPY_TYPES, SHAPES),
    arrays.arrays(NUMPY_TYPES, ()).map(lambda array: array[()]),
    tensors(),
)


def spelled(value):
    """Equal only for the same types and the same bits."""
    match value:
        case torch.Tensor() if value.is_sparse:
            return "sparse", value.is_coalesced(), spelled([value._indices(), value._values()])
        case torch.Tensor():
            return value.dtype, value.shape, bytes(tensor_file.raw_bytes(value))
        case np.ndarray() | np.generic():
            return type(value), value.dtype, value.shape, value.tobytes()
        case dict():
            return dict, spelled(list(value.items()))
        case list() | tuple() | deque():
            return type(value), getattr(value, "maxlen", None), [spelled(item) for item in value]
        case set() | frozenset():
            return type(value), value
    return type(value), repr(value)


def round_trip(value):
    found = {}
    text = json.dumps(tree.split(value, "state", found), allow_nan=False)
    with tempfile.TemporaryDirectory() as folder:
        tensor_file.write(path := Path(folder) / "file", found)
        return tree.join(json.loads(text), load_file(path).__getitem__)


@pytest.mark.slow
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_any_state_comes_back_with_the_same_types_and_bits(value):
    assert spelled(round_trip(value)) == spelled(value)


@pytest.mark.parametrize(
    "value",
    [
        {1: torch.zeros(1), "1": torch.ones(1), "a": {"b": torch.ones(2)}, "a/b": torch.ones(3)},
        {"tensor": "state"},
        torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,), check_invariants=True),
        torch.eye(3).to_sparse(),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(1).expand(4),
        np.arange(6).reshape(2, 3).T[::-1],
        np.random.default_rng(0).bit_generator.state,
        np.random.RandomState(0).get_state(),
    ],
)
def test_awkward_state_comes_back(value):
    assert spelled(round_trip(value)) == spelled(value)


@pytest.mark.parametrize("value", [object(), np.array(["text"]), np.zeros(1, np.complex128), len])
def test_what_would_need_a_pickle_is_refused_with_its_place(value):
    with pytest.raises(BadInput, match="Cannot save state/inner/0, a "):
        tree.split({"inner": [value]}, "state", {})
