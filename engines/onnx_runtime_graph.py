"""The INT8 graph in ONNX Runtime's own fused operators, which its optimiser does not find in the portable graph."""

import numpy as np

from .graph import Linear, Weights
from .onnx_graph import OnnxOps, Value
from .quantise import BOUND_PAIRS, Quantised

_DOMAIN = "com.microsoft"


class OnnxRuntimeOps(OnnxOps):
    """For a batch of one."""

    other_domains = (_DOMAIN,)

    def __init__(self, ranges: Weights) -> None:
        super().__init__(ranges=ranges)
        self.bound_pairs = BOUND_PAIRS in ranges

    def attend(self, x: Value, qkv: Linear, bias: np.ndarray) -> Value:
        _, heads, run, _ = bias.shape
        query, key, value = (self._reshape(part, -1, run, x.channels) for part in self._products(x, qkv, True, parts=3))
        mask = np.broadcast_to(bias, (x.tokens // run, heads, run, run)).astype(np.float32)
        no_bias = no_padding = ""
        inputs = (query, key, value, no_bias, no_padding, mask)
        mixed = self._node("MultiHeadAttention", *inputs, domain=_DOMAIN, num_heads=heads, scale=1.0)
        return self._tokens(mixed, x.tokens, x.channels)

    def _gelu(self, name: str) -> str:
        return self._node("Gelu", name, domain=_DOMAIN)

    def _int8_products(self, quantised: str, layer: Quantised, parts: int) -> list[str]:
        products = []
        columns = zip(
            np.split(layer.weight, parts, 1), np.split(layer.weight_scale, parts), np.split(layer.bias, parts)
        )
        for weight, scale, bias in columns:
            inputs = (quantised, weight, layer.input_scale, scale, layer.input_zero, "", self._real(bias))
            products.append(self._node("MatMulIntegerToFloat", *inputs, domain=_DOMAIN))
        return products
