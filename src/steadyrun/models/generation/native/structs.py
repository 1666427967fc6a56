"""What the compiled code is told, as C structs. An address of 0 means that there is no such part.

Nothing is checked on the other side. Whoever fills a struct keeps its tensors alive.
"""

from ctypes import Structure, c_float, c_int64

LANES = 16  # every row that the compiled code reads is a whole number of vectors of this length

FP32, BF16, FP16, INT8 = range(4)
GELU_TANH, GELU, RELU, SILU = range(4)

Address = c_int64


class Matrix(Structure):
    _fields_ = (
        ("rows", c_int64),
        ("columns", c_int64),
        ("dtype", c_int64),
        ("stored", Address),
        ("bias", Address),
        ("row_scales", Address),  # these three are for int8
        ("column_scales", Address),
        ("column_means", Address),
    )


class Norm(Structure):
    _fields_ = (
        ("weight", Address),
        ("bias", Address),
        ("subtracts_mean", c_int64),  # a layer norm does, and an RMS norm does not
        ("epsilon", c_float),
    )


class Block(Structure):
    _fields_ = (
        ("attention_norm", Norm),
        ("query", Matrix),
        ("key", Matrix),
        ("value", Matrix),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("is_rotary", c_int64),
        ("scale", c_float),
        ("output", Matrix),
        ("mlp_norm", Norm),
        ("activated", Matrix),  # GPT-2's first layer, or Llama's gate
        ("ungated", Matrix),
        ("down", Matrix),
    )


class Team(Structure):
    """OpenMP's functions, and room for each thread: `room` numbers, twice."""

    _fields_ = (
        ("thread_number", Address),
        ("thread_count", Address),
        ("barrier", Address),
        ("scratch", Address),
        ("room", c_int64),
    )


class Product(Structure):
    _fields_ = (
        ("team", Team),
        ("matrix", Matrix),
        ("count", c_int64),
        ("inputs", Address),
        ("outputs", Address),
    )


class Forward(Structure):
    """`length` more tokens for each of `batch` sequences that have `start` tokens so far."""

    _fields_ = (
        ("team", Team),
        ("blocks", Address),
        ("depth", c_int64),
        ("head_size", c_int64),
        ("activation", c_int64),
        ("final_norm", Norm),
        ("head", Matrix),
        ("batch", c_int64),
        ("start", c_int64),
        ("length", c_int64),
        ("capacity", c_int64),
        ("cache", Address),  # [depth, 2, batch, key heads, capacity, head_size]
        ("cosines", Address),  # [capacity, head_size]
        ("sines", Address),
        ("hidden", Address),  # the embeddings, which the blocks add to
        ("shared", Address),  # three times the team's `room`
        ("logits", Address),
    )
