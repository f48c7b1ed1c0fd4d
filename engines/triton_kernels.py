"""The Triton kernels of the `fused` back end. They have run on an H100, and on no Jetson.

A matrix of tokens is read through an index, so that shifting, windowing and merging move no data.

Weights that follow a LayerNorm have zero mean over their inputs, so the norm comes down to dividing the product by the
token's deviation. The kernel that writes a token also writes its moments: the sum and the sum of squares of each group
of channels. That keeps all but loads and products out of the inner loops.

With OVERLAP, a kernel starts while the one before it still runs. Until `_wait_for_inputs` it reads only constants.
"""

# Triton compiles these from their source, in a language that only looks like Python to a type checker.
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false
# pyright: reportOperatorIssue=false, reportPossiblyUnboundVariable=false

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import graph

EPSILON = tl.constexpr(graph.EPSILON)


@triton.jit
def _wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _load(pointers, inside, RAGGED: tl.constexpr):
    """A mask costs time, so there is one only where tiles do not divide the width, as with Swin-T's 96."""
    if RAGGED:  # noqa: SIM108 - Triton compiles only the branch of a statement that is taken
        values = tl.load(pointers, inside, 0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _load_moments(moments, row, GROUPS: tl.constexpr, GROUP_TILE: tl.constexpr):
    """Each row's sum and sum of squares. `moments` is [rows, 2, groups]."""
    group = tl.arange(0, GROUP_TILE)[None, :]
    at = moments + row[:, None] * (2 * GROUPS) + group
    total = tl.sum(_load(at, group < GROUPS, GROUPS != GROUP_TILE), 1)
    squares = tl.sum(_load(at + GROUPS, group < GROUPS, GROUPS != GROUP_TILE), 1)
    return total, squares


@triton.jit
def _store_moments(
    moments, token, live, values, first_channel,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, TOKEN_TILE: tl.constexpr, CHANNEL_TILE: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = WIDTH // GROUP
    grouped = tl.reshape(values, (TOKEN_TILE, CHANNEL_TILE // GROUP, GROUP))
    group = first_channel // GROUP + tl.arange(0, CHANNEL_TILE // GROUP)[None, :]
    at, inside = moments + token[:, None] * (2 * GROUPS) + group, live[:, None] & (group < GROUPS)
    tl.store(at, tl.sum(grouped, 2), inside)
    tl.store(at + GROUPS, tl.sum(grouped * grouped, 2), inside)


@triton.jit
def _inverse_deviation(total, squares, COUNT: tl.constexpr):
    mean = total / COUNT
    return tl.rsqrt(tl.maximum(squares / COUNT - mean * mean, 0.0) + EPSILON)


@triton.jit(do_not_specialize=["tokens"])
def linear(
    x, x_rows, x_moments, weight, bias, residual, residual_rows, out, out_moments, tokens,
    JOINED: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, CENTRE: tl.constexpr,
    NORM: tl.constexpr, GROUPS: tl.constexpr, GROUP_TILE: tl.constexpr,
    GELU: tl.constexpr, RESIDUAL: tl.constexpr, OUT_GROUP: tl.constexpr, OVERLAP: tl.constexpr,
    TOKEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
):  # fmt: skip
    """Each token is `JOINED` rows of `x`, each `WIDTH` wide. `weight` is [outputs, inputs].

    An `OUT_GROUP` of 0 writes no moments. Tokens and outputs past the end repeat the last, and are not stored.
    """
    RAGGED_IN: tl.constexpr = WIDTH % INPUT_TILE != 0
    RAGGED_OUT: tl.constexpr = OUTPUTS % OUTPUT_TILE != 0
    token = tl.program_id(1) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)
    output = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    live, wanted = token < tokens, output[None, :] < OUTPUTS
    read_token, read_output = tl.minimum(token, tokens - 1), output
    if RAGGED_OUT:
        read_output = tl.minimum(output, OUTPUTS - 1)
    row = tl.load(x_rows + read_token * JOINED)
    added = tl.load(bias + read_output)
    if RESIDUAL:
        residual_row = tl.load(residual_rows + read_token)
    _wait_for_inputs(OVERLAP)

    if RESIDUAL:
        skipped = _load(residual + residual_row[:, None] * OUTPUTS + output[None, :], wanted, RAGGED_OUT)
    product = tl.zeros((TOKEN_TILE, OUTPUT_TILE), tl.float32)
    total, squares = tl.zeros((TOKEN_TILE,), tl.float32), tl.zeros((TOKEN_TILE,), tl.float32)
    channel = tl.arange(0, INPUT_TILE)
    for part in tl.static_range(JOINED):
        if part:
            row = tl.load(x_rows + read_token * JOINED + part)
        if NORM:
            part_total, part_squares = _load_moments(x_moments, row, GROUPS, GROUP_TILE)
            total += part_total
            squares += part_squares
        source = x + row[:, None] * WIDTH + channel[None, :]
        columns = weight + (read_output[None, :] * JOINED + part) * WIDTH + channel[:, None]
        for start in range(0, WIDTH, INPUT_TILE):
            values = _load(source + start, channel[None, :] < WIDTH - start, RAGGED_IN)
            if CENTRE:
                values = values.to(tl.float16) - CENTRE
            factors = _load(columns + start, channel[:, None] < WIDTH - start, RAGGED_IN)
            product = tl.dot(values, factors, product)

    if NORM:
        product *= _inverse_deviation(total, squares, JOINED * WIDTH)[:, None]
    product += added[None, :]
    if GELU:  # the tanh form, as a sigmoid in base 2
        product = tl.fdiv(product, 1 + tl.exp2(product * (-2.3022082 - 0.10294324 * product * product)))
    if RESIDUAL:
        product += skipped.to(tl.float32)
    inside = live[:, None]
    if RAGGED_OUT:
        inside = inside & wanted
    tl.store(out + token[:, None] * OUTPUTS + output[None, :], product, inside)
    if OUT_GROUP:
        first_output = tl.program_id(0) * OUTPUT_TILE
        _store_moments(out_moments, token, live, product, first_output, OUTPUTS, OUT_GROUP, TOKEN_TILE, OUTPUT_TILE)


@triton.jit
def attend(
    x, x_rows, x_moments, weight, bias, position_bias, out,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, RUN: tl.constexpr, RUN_TILE: tl.constexpr, BIASES: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_TILE: tl.constexpr, PROJECTED: tl.constexpr, OVERLAP: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):  # fmt: skip
    """Attention for one window and one head. `position_bias` masks the padding of the run.

    It does the LayerNorm and the QKV product too, unless `x` is `PROJECTED` already.
    """
    RAGGED: tl.constexpr = WIDTH % INPUT_TILE != 0
    head, window = tl.program_id(0), tl.program_id(1)
    place, own = tl.arange(0, RUN_TILE), head * HEAD + tl.arange(0, HEAD)
    token = window * RUN + tl.minimum(place, RUN - 1)
    row = tl.load(x_rows + token)
    table = position_bias + ((window % BIASES) * (WIDTH // HEAD) + head) * RUN_TILE * RUN_TILE
    added = tl.load(table + place[:, None] * RUN_TILE + place[None, :])
    _wait_for_inputs(OVERLAP)

    if PROJECTED:
        at = x + row[:, None] * (3 * WIDTH) + own[None, :]
        query, key, value = tl.load(at), tl.load(at + WIDTH), tl.load(at + 2 * WIDTH)
    else:
        total, squares = _load_moments(x_moments, row, GROUPS, GROUP_TILE)
        channel = tl.arange(0, INPUT_TILE)
        source = x + row[:, None] * WIDTH + channel[None, :]
        columns = weight + own[None, :] * WIDTH + channel[:, None]
        query = tl.zeros((RUN_TILE, HEAD), tl.float32)
        key = tl.zeros((RUN_TILE, HEAD), tl.float32)
        value = tl.zeros((RUN_TILE, HEAD), tl.float32)
        for start in range(0, WIDTH, INPUT_TILE):
            values = _load(source + start, channel[None, :] < WIDTH - start, RAGGED)
            inside = channel[:, None] < WIDTH - start
            query = tl.dot(values, _load(columns + start, inside, RAGGED), query)
            key = tl.dot(values, _load(columns + start + WIDTH * WIDTH, inside, RAGGED), key)
            value = tl.dot(values, _load(columns + start + 2 * WIDTH * WIDTH, inside, RAGGED), value)
        scale = _inverse_deviation(total, squares, WIDTH)[:, None]
        query = (query * scale + tl.load(bias + own)[None, :]).to(tl.float16)
        key = (key * scale + tl.load(bias + WIDTH + own)[None, :]).to(tl.float16)
        value = (value * scale + tl.load(bias + 2 * WIDTH + own)[None, :]).to(tl.float16)

    scores = tl.dot(query, tl.trans(key)) + added
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(shares.to(tl.float16), value) * (1 / tl.sum(shares, 1))[:, None]
    tl.store(out + token[:, None] * WIDTH + own[None, :], mixed, place[:, None] < RUN)


@triton.jit(do_not_specialize=["tokens"])
def moments(
    x, out_moments, tokens,
    WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, GROUP: tl.constexpr, TOKEN_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """For tokens that no product has written."""
    token, channel = tl.program_id(0) * TOKEN_TILE + tl.arange(0, TOKEN_TILE), tl.arange(0, WIDTH_TILE)[None, :]
    _wait_for_inputs(OVERLAP)
    values = tl.load(x + token[:, None] * WIDTH + channel, (token[:, None] < tokens) & (channel < WIDTH), 0)
    _store_moments(out_moments, token, token < tokens, values.to(tl.float32), 0, WIDTH, GROUP, TOKEN_TILE, WIDTH_TILE)


@triton.jit(do_not_specialize=["tokens"])
def norm(
    x, x_rows, scale, shift, out, tokens,
    WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0) * TOKEN_TILE + tl.arange(0, TOKEN_TILE), tl.arange(0, WIDTH_TILE)
    row, inside = tl.load(x_rows + token, token < tokens, 0), channel[None, :] < WIDTH
    _wait_for_inputs(OVERLAP)
    values = tl.load(x + row[:, None] * WIDTH + channel[None, :], inside, 0).to(tl.float32)
    total = tl.sum(values, 1)
    values = (values - total[:, None] / WIDTH) * _inverse_deviation(total, tl.sum(values * values, 1), WIDTH)[:, None]
    values = values * tl.load(scale + channel[None, :], inside, 0) + tl.load(shift + channel[None, :], inside, 0)
    tl.store(out + token[:, None] * WIDTH + channel[None, :], values, inside & (token[:, None] < tokens))


@triton.jit
def mean(
    x, out,
    TOKENS: tl.constexpr, TOKEN_TILE: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    image, token = tl.program_id(0), tl.arange(0, TOKEN_TILE)[:, None]
    channel = tl.program_id(1) * WIDTH_TILE + tl.arange(0, WIDTH_TILE)
    inside = (token < TOKENS) & (channel[None, :] < WIDTH)
    _wait_for_inputs(OVERLAP)
    values = tl.load(x + (image * TOKENS + token) * WIDTH + channel[None, :], inside, 0)
    tl.store(out + image * WIDTH + channel, tl.sum(values.to(tl.float32), 0) / TOKENS, channel < WIDTH)


@triton.jit
def vector(
    x, weight, bias, out,
    WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, OUTPUTS: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr,
    IMAGES: tl.constexpr, OUTPUT_TILE: tl.constexpr,
):  # fmt: skip
    """A layer on each image's pooled token, in FP32. It would leave tensor cores mostly empty, so it uses none."""
    output = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    channel = tl.arange(0, WIDTH_TILE)[None, :]
    factors = _load(weight + output[:, None] * WIDTH + channel, channel < WIDTH, WIDTH != WIDTH_TILE)
    _wait_for_inputs(OVERLAP)
    for image in tl.static_range(IMAGES):
        values = _load(x + image * WIDTH + channel, channel < WIDTH, WIDTH != WIDTH_TILE)
        result = tl.sum(factors * values, 1) + tl.load(bias + output)
        if GELU:
            result *= 0.5 + 0.5 * tl.erf(result * 0.7071067811865476)
        tl.store(out + image * OUTPUTS + output, result)


@triton.jit
def softmax(x, bounds, out, WIDTH: tl.constexpr, CLASS_TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """For one image and one attribute, whose columns lie between two of `bounds`."""
    image, attribute = tl.program_id(0), tl.program_id(1)
    column = tl.load(bounds + attribute) + tl.arange(0, CLASS_TILE)
    inside = column < tl.load(bounds + attribute + 1)
    _wait_for_inputs(OVERLAP)
    logits = tl.load(x + image * WIDTH + column, inside, float("-inf"))
    shares = tl.exp(logits - tl.max(logits, 0))
    tl.store(out + image * WIDTH + column, shares / tl.sum(shares, 0), inside)


@triton.jit
def less_last(
    x, out, out_moments,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, GROUP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """For one token of one image. `x` has one more token an image than `out`."""
    place, image = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1)
    channel = tl.arange(0, WIDTH_TILE)[None, :]
    first, token = x + image * (TOKENS + 1) * WIDTH + channel, image * TOKENS + place
    _wait_for_inputs(OVERLAP)
    values = tl.load(first + place[:, None] * WIDTH, channel < WIDTH, 0)
    values -= tl.load(first + TOKENS * WIDTH, channel < WIDTH, 0)
    tl.store(out + token[:, None] * WIDTH + channel, values, channel < WIDTH)
    _store_moments(out_moments, token, place < TOKENS, values.to(tl.float32), 0, WIDTH, GROUP, 1, WIDTH_TILE)


@triton.jit
def join(
    first, second, out, FIRST: tl.constexpr, SECOND: tl.constexpr, WIDTH_TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    image, column = tl.program_id(0), tl.arange(0, WIDTH_TILE)
    in_second = (column >= FIRST) & (column < FIRST + SECOND)
    _wait_for_inputs(OVERLAP)
    values = tl.load(first + image * FIRST + column, column < FIRST, 0)
    values += tl.load(second + image * SECOND + column - FIRST, in_second, 0)
    tl.store(out + image * (FIRST + SECOND) + column, values, column < FIRST + SECOND)
