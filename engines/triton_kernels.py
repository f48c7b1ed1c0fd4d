"""The Triton kernels of the `fused` back end. They are checked in Triton's interpreter, and have never run on a GPU.

A matrix of tokens is read through an index, so that shifting, windowing and merging move no data. Weights that follow
a LayerNorm have zero mean over their inputs, so the norm comes down to dividing the product by the deviation.
"""

# Triton compiles these from their source, in a language that only looks like Python to a type checker.
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false

import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-5)


@triton.jit
def _inverse_deviation(total, squares, COUNT: tl.constexpr):
    mean = total / COUNT
    return tl.rsqrt(tl.maximum(squares / COUNT - mean * mean, 0.0) + EPSILON)


@triton.jit
def linear(
    x, x_rows, weight, bias, residual, residual_rows, out, tokens,
    JOINED: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, CENTRE: tl.constexpr,
    NORM: tl.constexpr, GELU: tl.constexpr, RESIDUAL: tl.constexpr,
    TOKEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
):  # fmt: skip
    """Each token is `JOINED` rows of `x`, each `WIDTH` wide. `weight` is [outputs, inputs]."""
    token = tl.program_id(0) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)
    output = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    live, wanted = token < tokens, output < OUTPUTS
    product = tl.zeros((TOKEN_TILE, OUTPUT_TILE), tl.float32)
    total, squares = tl.zeros((TOKEN_TILE,), tl.float32), tl.zeros((TOKEN_TILE,), tl.float32)
    for part in tl.static_range(JOINED):
        source = x + tl.load(x_rows + token * JOINED + part, live, 0)[:, None] * WIDTH
        columns = weight + (output[None, :] * JOINED + part) * WIDTH
        for start in range(0, WIDTH, INPUT_TILE):
            channel = start + tl.arange(0, INPUT_TILE)
            values = tl.load(source + channel[None, :], channel[None, :] < WIDTH, 0)
            if CENTRE:
                values = values.to(weight.dtype.element_ty) - CENTRE
            factors = tl.load(columns + channel[:, None], (channel[:, None] < WIDTH) & wanted[None, :], 0)
            product = tl.dot(values, factors, product, input_precision="ieee")
            if NORM:
                wide = values.to(tl.float32)
                total += tl.sum(wide, 1)
                squares += tl.sum(wide * wide, 1)
    if NORM:
        product *= _inverse_deviation(total, squares, JOINED * WIDTH)[:, None]
    product += tl.load(bias + output, wanted, 0)[None, :]
    if GELU:
        product *= 0.5 + 0.5 * tl.erf(product * 0.7071067811865476)
    inside = live[:, None] & wanted[None, :]
    if RESIDUAL:
        row = tl.load(residual_rows + token, live, 0)
        product += tl.load(residual + row[:, None] * OUTPUTS + output[None, :], inside, 0).to(tl.float32)
    tl.store(out + token[:, None] * OUTPUTS + output[None, :], product, inside)


@triton.jit
def attend(
    x, x_rows, weight, bias, position_bias, out,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, RUN: tl.constexpr, RUN_TILE: tl.constexpr, BIASES: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):  # fmt: skip
    """LayerNorm, QKV and attention for one window and one head. `position_bias` masks the padding of the run."""
    window, head = tl.program_id(0), tl.program_id(1)
    place, own = tl.arange(0, RUN_TILE), head * HEAD + tl.arange(0, HEAD)
    token = window * RUN + place
    source = x + tl.load(x_rows + token, place < RUN, 0)[:, None] * WIDTH
    query = tl.zeros((RUN_TILE, HEAD), tl.float32)
    key = tl.zeros((RUN_TILE, HEAD), tl.float32)
    value = tl.zeros((RUN_TILE, HEAD), tl.float32)
    total, squares = tl.zeros((RUN_TILE,), tl.float32), tl.zeros((RUN_TILE,), tl.float32)
    for start in range(0, WIDTH, INPUT_TILE):
        channel = start + tl.arange(0, INPUT_TILE)
        values = tl.load(source + channel[None, :], channel[None, :] < WIDTH, 0)
        factors, inside = weight + own[None, :] * WIDTH + channel[:, None], channel[:, None] < WIDTH
        query = tl.dot(values, tl.load(factors, inside, 0), query)
        key = tl.dot(values, tl.load(factors + WIDTH * WIDTH, inside, 0), key)
        value = tl.dot(values, tl.load(factors + 2 * WIDTH * WIDTH, inside, 0), value)
        wide = values.to(tl.float32)
        total += tl.sum(wide, 1)
        squares += tl.sum(wide * wide, 1)
    scale = _inverse_deviation(total, squares, WIDTH)[:, None]
    query = (query * scale + tl.load(bias + own)[None, :]).to(tl.float16)
    key = (key * scale + tl.load(bias + WIDTH + own)[None, :]).to(tl.float16)
    value = (value * scale + tl.load(bias + 2 * WIDTH + own)[None, :]).to(tl.float16)
    table = position_bias + ((window % BIASES) * (WIDTH // HEAD) + head) * RUN_TILE * RUN_TILE
    scores = tl.dot(query, tl.trans(key)) + tl.load(table + place[:, None] * RUN_TILE + place[None, :])
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(shares.to(tl.float16), value) / tl.sum(shares, 1)[:, None]
    tl.store(out + token[:, None] * WIDTH + own[None, :], mixed, place[:, None] < RUN)


@triton.jit
def norm(
    x, x_rows, scale, shift, out, tokens,
    WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0) * TOKEN_TILE + tl.arange(0, TOKEN_TILE), tl.arange(0, WIDTH_TILE)
    row, inside = tl.load(x_rows + token, token < tokens, 0), channel[None, :] < WIDTH
    values = tl.load(x + row[:, None] * WIDTH + channel[None, :], inside, 0).to(tl.float32)
    total = tl.sum(values, 1)
    values = (values - total[:, None] / WIDTH) * _inverse_deviation(total, tl.sum(values * values, 1), WIDTH)[:, None]
    values = values * tl.load(scale + channel[None, :], inside, 0) + tl.load(shift + channel[None, :], inside, 0)
    tl.store(out + token[:, None] * WIDTH + channel[None, :], values, inside & (token[:, None] < tokens))


@triton.jit
def mean(x, out, TOKENS: tl.constexpr, TOKEN_TILE: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr):
    image, token = tl.program_id(0), tl.arange(0, TOKEN_TILE)[:, None]
    channel = tl.program_id(1) * WIDTH_TILE + tl.arange(0, WIDTH_TILE)
    inside = (token < TOKENS) & (channel[None, :] < WIDTH)
    values = tl.load(x + (image * TOKENS + token) * WIDTH + channel[None, :], inside, 0)
    tl.store(out + image * WIDTH + channel, tl.sum(values, 0) / TOKENS, channel < WIDTH)


@triton.jit
def softmax(x, bounds, out, WIDTH: tl.constexpr, CLASS_TILE: tl.constexpr):
    """For one image and one attribute, whose columns lie between two of `bounds`."""
    image, attribute = tl.program_id(0), tl.program_id(1)
    column = tl.load(bounds + attribute) + tl.arange(0, CLASS_TILE)
    inside = column < tl.load(bounds + attribute + 1)
    logits = tl.load(x + image * WIDTH + column, inside, float("-inf"))
    shares = tl.exp(logits - tl.max(logits, 0))
    tl.store(out + image * WIDTH + column, shares / tl.sum(shares, 0), inside)
