"""The tilings that each Triton kernel may be tuned among, the likeliest first."""

from triton import next_power_of_2

Tiling = dict[str, int]

SMALLEST_TILE = 16  # that `tl.dot` takes

# Tokens, outputs, inputs, warps and stages. The first of each list was the fastest in Swin-B's stage III on an H200.
_LINEAR_KEYS = ("TOKEN_TILE", "OUTPUT_TILE", "INPUT_TILE", "num_warps", "num_stages")
_FEW_TOKENS = {
    "widening": [(64, 64, 128, 4, 5), (64, 128, 128, 8, 3)],
    "square": [(64, 32, 256, 4, 4)],
    "narrowing": [(32, 32, 256, 4, 5), (32, 32, 512, 4, 3)],
}
_MANY_TOKENS = {
    "widening": [(128, 256, 64, 8, 3)],
    "square": [(64, 128, 128, 8, 4)],
    "narrowing": [(64, 128, 128, 8, 4)],
}
_OTHERS_FOR_FEW = [
    (64, 64, 64, 4, 4),
    (32, 32, 128, 4, 4),
    (64, 32, 128, 4, 5),
    (32, 64, 128, 4, 5),
    (16, 32, 256, 4, 4),
]
_OTHERS_FOR_MANY = [
    (64, 64, 64, 4, 4),
    (128, 128, 64, 8, 4),
    (64, 128, 64, 4, 4),
    (128, 64, 64, 4, 5),
    (64, 64, 128, 4, 5),
]
_BETWEEN = [(64, 128, 128, 8, 3), (128, 128, 64, 8, 4), (64, 64, 256, 4, 3), (32, 64, 256, 4, 4)]
_BETWEEN_FROM = 392  # tokens: eight images in stage IV
_MANY_FROM = 784  # tokens: four images in stage III
_ATTENTION = [(64, 6), (128, 4), (64, 3), (256, 2)]  # inputs and stages


def for_linear(tokens: int, width: int, outputs: int) -> list[Tiling]:
    kind = "widening" if outputs > width else "square" if outputs == width else "narrowing"
    sizes = _MANY_TOKENS[kind] + _OTHERS_FOR_MANY if tokens >= _MANY_FROM else _FEW_TOKENS[kind] + _OTHERS_FOR_FEW
    if _BETWEEN_FROM <= tokens < _MANY_FROM:
        sizes = _BETWEEN + sizes
    fitted = [
        (covering(token_tile, tokens), covering(output_tile, outputs), _dividing(input_tile, width), warps, stages)
        for token_tile, output_tile, input_tile, warps, stages in sizes
    ]
    return [dict(zip(_LINEAR_KEYS, tiling)) for tiling in dict.fromkeys(fitted)]


def for_attention(width: int) -> list[Tiling]:
    fitted = dict.fromkeys((_dividing(input_tile, width), stages) for input_tile, stages in _ATTENTION)
    return [{"INPUT_TILE": input_tile, "num_stages": stages} for input_tile, stages in fitted]


def for_vector(outputs: int) -> list[Tiling]:
    return [{"OUTPUT_TILE": tile} for tile in (4, 1) if outputs % tile == 0]


def covering(tile: int, size: int) -> int:
    """No larger than it takes to cover the size."""
    return max(min(tile, next_power_of_2(size)), SMALLEST_TILE)


def _dividing(tile: int, width: int) -> int:
    """The largest up to `tile` that divides the width, so that the inner loop needs no mask: 32 for Swin-T's 96."""
    largest_dividing = width & -width
    return max(min(tile, largest_dividing), SMALLEST_TILE)
