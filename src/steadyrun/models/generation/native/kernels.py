"""A transformer's forward pass for a few tokens, in Numba.

Every thread runs `forward`, takes its share of each product and waits for the others. An output is
summed by one thread in a fixed order, so the results do not depend on the number of threads.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
from numpy import float32, rint

from steadyrun.models.generation.native import structs
from steadyrun.models.generation.native import vectors as v
from steadyrun.models.generation.native.structs import LANES

F = TypeVar("F", bound=Callable[..., Any])
Pointer = Any
Struct = Any

# Sums may be reordered. Infinities and NaNs still reach the logits, where they are reported.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}

_AHEAD = 4096  # bytes that are prefetched in each stream of weights
_SERIES = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))  # of 2**x
_BLOCK_BYTES = ctypes.sizeof(structs.Block)
_block_at, _forward_at = v.struct_at(structs.Block), v.struct_at(structs.Forward)
_product_at = v.struct_at(structs.Product)


def _compiled(function: F) -> F:
    unwrapped: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**OPTIONS, **unwrapped)(function))


class _Thread(NamedTuple):
    number: int
    threads: int
    inputs: Pointer  # its own copy of a product's inputs, or its attention scores
    scaled: Pointer  # the same, as an int8 matrix needs them


def product(address: int) -> None:
    job = _product_at(address)
    inputs, outputs = v.floats(job.inputs), v.floats(job.outputs)
    _multiply(job.matrix, inputs, job.count, outputs, False, _this_thread(job.team))


def forward(address: int) -> None:
    job = _forward_at(address)
    thread = _this_thread(job.team)
    for depth in range(job.depth):
        block = _block_at(job.blocks + depth * _BLOCK_BYTES)
        _attention(job, block, depth, thread)
        _mlp(job, block, thread)
    width = job.head.columns
    for sequence in range(job.batch):
        last = v.floats(job.hidden) + ((sequence + 1) * job.length - 1) * width
        _normalise(job.final_norm, last, 1, width, thread.inputs + sequence * width)
    _multiply(job.head, thread.inputs, job.batch, v.floats(job.logits), False, thread)


@_compiled
def _this_thread(team: Struct) -> _Thread:
    number, threads = v.call_for_int(team.thread_number), v.call_for_int(team.thread_count)
    scratch = v.floats(team.scratch) + 2 * number * team.room
    return _Thread(number, threads, scratch, scratch + team.room)


@_compiled
def _share(count: int, thread: _Thread) -> tuple[int, int]:
    return count * thread.number // thread.threads, count * (thread.number + 1) // thread.threads


@_compiled
def _attention(job: Struct, block: Struct, depth: int, thread: _Thread) -> None:
    count, size, hidden = job.batch * job.length, job.head_size, v.floats(job.hidden)
    queries = v.floats(job.shared)
    keys, values = queries + job.team.room, queries + 2 * job.team.room
    _normalise(block.attention_norm, hidden, count, block.query.columns, thread.inputs)
    _multiply(block.query, thread.inputs, count, queries, False, thread)
    _multiply(block.key, thread.inputs, count, keys, False, thread)
    _multiply(block.value, thread.inputs, count, values, False, thread)
    v.call(job.team.barrier)

    heads, key_heads = block.query.rows // size, block.key.rows // size
    per_head = job.capacity * size
    to_values = job.batch * key_heads * per_head
    cache = v.floats(job.cache) + 2 * depth * to_values
    for index in range(*_share(count * key_heads, thread)):
        token, head = divmod(index, key_heads)
        sequence, place = token // job.length, job.start + token % job.length
        _position(job, block, block.key_norm, keys + index * size, place)
        slot = cache + (sequence * key_heads + head) * per_head + place * size
        for i in range(0, size, LANES):
            v.store(slot + i, v.load(keys + index * size + i))
            v.store(slot + to_values + i, v.load(values + index * size + i))
    v.call(job.team.barrier)

    for index in range(*_share(count * heads, thread)):
        token, head = divmod(index, heads)
        sequence, place = token // job.length, job.start + token % job.length
        query = queries + index * size
        _position(job, block, block.query_norm, query, place)
        past = cache + (sequence * key_heads + head * key_heads // heads) * per_head
        _attend(query, past, past + to_values, place + 1, size, block.scale, thread.inputs)
    v.call(job.team.barrier)

    _multiply(block.output, queries, count, hidden, True, thread)
    v.call(job.team.barrier)


@_compiled
def _position(job: Struct, block: Struct, norm: Struct, head: Pointer, place: int) -> None:
    """Normalise and rotate one head of a query or a key, in a model that does so."""
    size, half = job.head_size, job.head_size // 2
    if norm.weight:
        _normalise(norm, head, 1, size, head)
    if block.is_rotary:
        cosines, sines = v.floats(job.cosines) + place * size, v.floats(job.sines) + place * size
        for i in range(half):
            first, second = head[i], head[half + i]
            head[i] = first * cosines[i] - second * sines[i]
            head[half + i] = second * cosines[i] + first * sines[i]


@_compiled
def _attend(
    query: Pointer,
    keys: Pointer,
    values: Pointer,
    seen: int,
    size: int,
    scale: float,
    scores: Pointer,
) -> None:
    """Replace `query` with the mix of the first `seen` values."""
    best = float32(-math.inf)
    for place in range(seen):
        sums = v.filled(0)
        for i in range(0, size, LANES):
            v.prefetch(keys + place * size + i, _AHEAD)
            v.prefetch(values + place * size + i, 0)
            sums = v.multiply_add(v.load(query + i), v.load(keys + place * size + i), sums)
        scores[place] = v.total(sums) * scale
        best = max(best, scores[place])
    whole = float32(0)
    for place in range(seen):
        scores[place] = _exp(scores[place] - best)
        whole += scores[place]
    for i in range(0, size, LANES):
        mixed = v.filled(0)
        for place in range(seen):
            value = v.load(values + place * size + i)
            mixed = v.multiply_add(v.filled(scores[place]), value, mixed)
        v.store(query + i, v.multiply_add(mixed, v.filled(1 / whole), v.filled(0)))


@_compiled
def _mlp(job: Struct, block: Struct, thread: _Thread) -> None:
    count, inner, hidden = job.batch * job.length, block.activated.rows, v.floats(job.hidden)
    activated = v.floats(job.shared)
    ungated = activated + job.team.room
    _normalise(block.mlp_norm, hidden, count, block.activated.columns, thread.inputs)
    _multiply(block.activated, thread.inputs, count, activated, False, thread)
    if block.ungated.rows:
        _multiply(block.ungated, thread.inputs, count, ungated, False, thread)
    first, end = _share(inner, thread)  # what this thread has just computed
    for token in range(count):
        own, factors = activated + token * inner + first, ungated + token * inner + first
        _activate(own, end - first, job.activation)
        for i in range(end - first if block.ungated.rows else 0):
            own[i] *= factors[i]
    v.call(job.team.barrier)

    _multiply(block.down, activated, count, hidden, True, thread)
    v.call(job.team.barrier)


@_compiled
def _activate(values: Pointer, count: int, kind: int) -> None:
    one = float32(1)
    if kind == structs.RELU:
        for i in range(count):
            values[i] = float32(0) if values[i] < 0 else values[i]
    elif kind == structs.GELU:
        for i in range(count):
            values[i] *= float32(0.5) * (one + math.erf(values[i] * float32(0.5**0.5)))
    else:  # SiLU, or GELU by tanh, where (1 + tanh(u)) / 2 is the sigmoid of 2u
        is_silu = kind == structs.SILU
        slope = one if is_silu else float32(2 * (2 / math.pi) ** 0.5)
        bend = float32(0) if is_silu else float32(0.044715)
        for i in range(count):
            x = values[i]
            values[i] = x / (one + _exp(-slope * (x + bend * x * x * x)))


@_compiled
def _exp(x: Any) -> Any:
    """Unlike the C library's, this one is vectorised in a loop. A NaN stays one."""
    power = x * float32(1 / math.log(2))
    power = float32(-127) if power < float32(-127) else power
    power = float32(128) if power > float32(128) else power
    whole, result = rint(power), float32(0)
    for coefficient in _SERIES:
        result = result * (power - whole) + coefficient
    return result * v.power_of_two(whole)


@_compiled
def _normalise(norm: Struct, inputs: Pointer, count: int, width: int, outputs: Pointer) -> None:
    weight, bias = v.floats(norm.weight), v.floats(norm.bias)
    for token in range(count):
        x, y = inputs + token * width, outputs + token * width
        mean = squares = float32(0)
        if norm.subtracts_mean:
            for i in range(width):
                mean += x[i]
            mean /= float32(width)
        for i in range(width):
            squares += (x[i] - mean) * (x[i] - mean)
        factor = float32(1 / math.sqrt(squares / width + norm.epsilon))
        for i in range(width):
            y[i] = (x[i] - mean) * factor * weight[i]
        if norm.bias:
            for i in range(width):
                y[i] += bias[i]


@_compiled
def _multiply(
    matrix: Struct, inputs: Pointer, count: int, outputs: Pointer, adds: bool, thread: _Thread
) -> None:
    """This thread's share of the outputs, for `count` rows of inputs. It writes or `adds` them."""
    stored, offsets = matrix.stored, thread.scaled + count * matrix.columns
    job = (matrix, count, offsets, outputs, adds, _share(matrix.rows, thread))
    if matrix.dtype == structs.FP32:
        _multiply_rows(v.floats(stored), inputs, *job)
    elif matrix.dtype == structs.BF16:
        _multiply_rows(v.bfloats(stored), inputs, *job)
    elif matrix.dtype == structs.FP16:
        _multiply_rows(v.halves(stored), inputs, *job)
    else:
        _scale_inputs(matrix, inputs, count, thread.scaled, offsets)
        _multiply_rows(v.levels(stored), thread.scaled, *job)


@_compiled
def _scale_inputs(
    matrix: Struct, inputs: Pointer, count: int, scaled: Pointer, offsets: Pointer
) -> None:
    """Apply an int8 matrix's column scales and means to the inputs, which are fewer."""
    scales, means = v.floats(matrix.column_scales), v.floats(matrix.column_means)
    for token in range(count):
        start, sums = token * matrix.columns, v.filled(0)
        for i in range(0, matrix.columns, LANES):
            x = v.load(inputs + start + i)
            v.store(scaled + start + i, v.multiply_add(x, v.load(scales + i), v.filled(0)))
            sums = v.multiply_add(x, v.load(means + i), sums)
        offsets[token] = v.total(sums)


@_compiled
def _multiply_rows(
    weights: Pointer,
    inputs: Pointer,
    matrix: Struct,
    count: int,
    offsets: Pointer,
    outputs: Pointer,
    adds: bool,
    share: tuple[int, int],
) -> None:
    """Reading the weights is the whole cost, and a core reads four streams faster than one.

    So the share is cut into quarters, and a row of each is taken at a time.
    """
    (first, end), rows, columns = share, matrix.rows, matrix.columns
    scales, bias = v.floats(matrix.row_scales), v.floats(matrix.bias)
    is_scaled, has_bias = matrix.row_scales != 0, matrix.bias != 0
    quarter, last = (end - first + 3) // 4, end - 1
    for row in range(first, first + quarter):
        a = weights + row * columns
        b = weights + min(row + quarter, last) * columns
        c = weights + min(row + 2 * quarter, last) * columns
        d = weights + min(row + 3 * quarter, last) * columns
        for token in range(count):
            x = inputs + token * columns
            sum_a = sum_b = sum_c = sum_d = v.filled(0)
            for i in range(0, columns, LANES):
                v.prefetch(a + i, _AHEAD)
                v.prefetch(b + i, _AHEAD)
                v.prefetch(c + i, _AHEAD)
                v.prefetch(d + i, _AHEAD)
                factors = v.load(x + i)
                sum_a = v.multiply_add(v.load(a + i), factors, sum_a)
                sum_b = v.multiply_add(v.load(b + i), factors, sum_b)
                sum_c = v.multiply_add(v.load(c + i), factors, sum_c)
                sum_d = v.multiply_add(v.load(d + i), factors, sum_d)
            totals = (v.total(sum_a), v.total(sum_b), v.total(sum_c), v.total(sum_d))
            for part in range(4):
                index, value = row + part * quarter, totals[part]
                if index < end:
                    if is_scaled:
                        value = value * scales[index] + offsets[token]
                    if has_bias:
                        value += bias[index]
                    if adds:
                        value += outputs[token * rows + index]
                    outputs[token * rows + index] = value
