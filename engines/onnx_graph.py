"""The inference graph as ONNX, in FP32, FP16 or INT8."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..models.familiarity import Familiarity
from ..models.manifest import Architecture
from ..models.schema import Schema
from . import graph
from .graph import EPSILON, PATCH, PIXEL_CENTRE, Linear, Weights
from .quantise import Quantised, quantise

OPSET = 17
IR_VERSION = 8  # the oldest that has this opset, so that JetPack's libraries read it
BATCH = "batch"


class Value(NamedTuple):
    name: str
    tokens: int
    channels: int


def trunk_graph(weights: Weights, architecture: Architecture, ops: "OnnxOps | None" = None) -> onnx.ModelProto:
    """`frames` to `features`. In FP32, unless `ops` says otherwise."""
    ops = ops or OnnxOps()
    frames = ops.input("frames", TensorProto.UINT8, [architecture.size, architecture.size, 3])
    features = graph.trunk(ops, frames, weights, architecture)
    return ops.model({"features": (features.name, list(architecture.feature_shape))})


def tip_graph(
    weights: Weights, architecture: Architecture, schema: Schema, ops: "OnnxOps | None" = None
) -> onnx.ModelProto:
    """`features` to `probs`."""
    ops = ops or OnnxOps()
    features = ops.input("features", TensorProto.FLOAT, list(architecture.feature_shape))
    probs = graph.tip(ops, features._replace(name=ops.narrowed(features.name)), weights, architecture, schema)
    return ops.model({"probs": (probs.name, [sum(schema.sizes)])})


def watchful_tip_graph(
    weights: Weights, architecture: Architecture, schema: Schema, familiarity: Familiarity, ops: "OnnxOps"
) -> onnx.ModelProto:
    tokens, channels = architecture.feature_shape
    inputs = ops.input("features", TensorProto.FLOAT, [tokens + 1, channels])
    result = graph.watchful_tip(ops, inputs, weights, architecture, schema, familiarity)
    return ops.model({"result": (result.name, [result.channels])})


def layer_inputs_graph(weights: Weights, architecture: Architecture) -> onnx.ModelProto:
    """The FP32 trunk, giving what enters each linear layer that INT8 can take, under that layer's name."""
    ops = OnnxOps()
    graph.trunk(ops, ops.input("frames", TensorProto.UINT8, [architecture.size] * 2 + [3]), weights, architecture)
    del ops.layer_inputs["patch_embed"]
    return ops.model({layer: (x.name, [x.tokens, x.channels]) for layer, x in ops.layer_inputs.items()})


class OnnxOps:
    """Writes one graph."""

    other_domains: tuple[str, ...] = ()  # of operators beyond ONNX's own
    bound_pairs = False  # the portable graph is for processors whose INT8 sums cannot overflow

    def __init__(self, *, half: bool = False, ranges: Weights | None = None, layer_norm_operator: bool = True) -> None:
        """The layers that `ranges` names are in INT8."""
        self.half, self.ranges, self.layer_norm_operator = half, ranges or {}, layer_norm_operator
        self.layer_inputs: dict[str, Value] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, kind: int, shape: list[int]) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, kind, [BATCH, *shape]))
        return Value(name, shape[0], shape[-1])

    def model(self, outputs: Mapping[str, tuple[str, list[int]]]) -> onnx.ModelProto:
        infos = []
        for name, (value, shape) in outputs.items():
            self._nodes.append(helper.make_node("Identity", [self._widened(value)], [name]))
            infos.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape]))
        body = helper.make_graph(self._nodes, "roadscene", self._inputs, infos, self._constants)
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in self.other_domains)]
        return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION)

    def patches(self, frames: Value, size: int) -> Value:
        side = size // PATCH
        x = self._node("Cast", frames.name, to=TensorProto.FLOAT16 if self.half else TensorProto.FLOAT)
        x = self._node("Sub", x, self._real(PIXEL_CENTRE))
        x = self._node("Transpose", self._reshape(x, -1, PATCH, side, PATCH * 3), perm=[0, 2, 1, 3])
        return self._tokens(x, side * side, PATCH * PATCH * 3)

    def take(self, x: Value, index: np.ndarray, joined: int = 1) -> Value:
        taken = self._node("Gather", x.name, index.astype(np.int32), axis=1)
        return x._replace(name=taken) if joined == 1 else self._tokens(taken, x.tokens // joined, x.channels * joined)

    def norm(self, x: Value, scale: np.ndarray, shift: np.ndarray) -> Value:
        wide = self._widened(x.name)  # the squares would overflow FP16
        if self.layer_norm_operator:
            normed = self._node("LayerNormalization", wide, scale, shift, axis=-1, epsilon=EPSILON)
        else:
            normed = self._node("Add", self._node("Mul", self._standardised(wide), scale), shift)
        return x._replace(name=self.narrowed(normed))

    def linear(
        self, x: Value, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: Value | None = None
    ) -> Value:
        (y,) = self._products(x, layer, norm, parts=1)
        if gelu:
            y = self._gelu(y)
        return Value(self._node("Add", y, residual.name) if residual else y, x.tokens, len(layer.bias))

    def attend(self, x: Value, qkv: Linear, bias: np.ndarray) -> Value:
        windows, heads, run, _ = bias.shape
        q, k, v = (
            self._node("Transpose", self._reshape(part, -1, run, heads, x.channels // heads), perm=order)
            for part, order in zip(self._products(x, qkv, True, parts=3), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        )
        mask = self._real(bias)
        if windows > 1:  # folded away wherever the batch size is fixed
            batch = self._node("Shape", self._inputs[0].name, end=1)
            mask = self._node("Tile", mask, self._node("Concat", batch, np.ones(3, np.int64), axis=0))
        attention = self._node("Softmax", self._node("Add", self._node("MatMul", q, k), mask), axis=-1)
        mixed = self._node("Transpose", self._node("MatMul", attention, v), perm=[0, 2, 1, 3])
        return self._tokens(mixed, x.tokens, x.channels)

    def pool(self, x: Value) -> Value:
        x, self.half = x._replace(name=self._widened(x.name)), False
        x = self.norm(x, np.ones(x.channels, np.float32), np.zeros(x.channels, np.float32))
        return Value(self._node("ReduceMean", x.name, axes=[1], keepdims=0), 1, x.channels)

    def softmax(self, x: Value, sizes: list[int]) -> Value:
        ends = np.cumsum(sizes)[:, None].astype(np.int64)
        parts = [self._node("Slice", x.name, end - size, end, np.ones(1, np.int64)) for size, end in zip(sizes, ends)]
        return x._replace(name=self._node("Concat", *(self._node("Softmax", part, axis=1) for part in parts), axis=1))

    def less_last(self, x: Value) -> Value:
        last, end, along_tokens = (np.array([index], np.int64) for index in (x.tokens - 1, x.tokens, 1))
        others = self._node("Slice", x.name, np.zeros(1, np.int64), last, along_tokens)
        difference = self._node("Sub", others, self._node("Slice", x.name, last, end, along_tokens))
        return Value(self.narrowed(difference), x.tokens - 1, x.channels)

    def mean(self, x: Value) -> Value:
        return Value(self._node("ReduceMean", self._widened(x.name), axes=[1], keepdims=0), 1, x.channels)

    def join(self, first: Value, second: Value) -> Value:
        return Value(self._node("Concat", first.name, second.name, axis=1), 1, first.channels + second.channels)

    def narrowed(self, name: str) -> str:
        return self._node("Cast", name, to=TensorProto.FLOAT16) if self.half else name

    def _widened(self, name: str) -> str:
        return self._node("Cast", name, to=TensorProto.FLOAT) if self.half else name

    def _standardised(self, name: str) -> str:
        centred = self._node("Sub", name, self._node("ReduceMean", name, axes=[-1]))
        variance = self._node("ReduceMean", self._node("Mul", centred, centred), axes=[-1])
        deviation = self._node("Sqrt", self._node("Add", variance, np.array(EPSILON, np.float32)))
        return self._node("Div", centred, deviation)

    def _products(self, x: Value, layer: Linear, norm: bool, parts: int) -> list[str]:
        """x @ weight + bias, with the outputs in equal parts."""
        int8 = None
        if layer.name in self.ranges:
            int8 = quantise(layer, self.ranges[layer.name], centred=norm, bound_pairs=self.bound_pairs)
        if norm:
            scale = int8.smoothing if int8 else np.ones(x.channels, np.float32)
            x = self.norm(x, scale, int8.shift if int8 else np.zeros_like(scale))
        self.layer_inputs[layer.name] = x
        if int8 is None:
            weights = [self._real(weight) for weight in np.split(layer.weight, parts, 1)]
            return self._affine(x.name, weights, layer.bias)
        smoothed = x.name if norm else self._node("Mul", x.name, int8.smoothing)
        return self._int8_products(
            self._node("QuantizeLinear", smoothed, int8.input_scale, int8.input_zero), int8, parts
        )

    def _int8_products(self, quantised: str, layer: Quantised, parts: int) -> list[str]:
        source = self._node("DequantizeLinear", quantised, layer.input_scale, layer.input_zero)
        weights = [
            self._node("DequantizeLinear", weight, scale, np.zeros(len(scale), np.int8), axis=1)
            for weight, scale in zip(np.split(layer.weight, parts, 1), np.split(layer.weight_scale, parts))
        ]
        return self._affine(source, weights, layer.bias)

    def _affine(self, source: str, weights: Sequence[str | np.ndarray], bias: np.ndarray) -> list[str]:
        products = [self._node("MatMul", source, weight) for weight in weights]
        biases = np.split(bias, len(weights))
        return [self._node("Add", product, self._real(part)) for product, part in zip(products, biases)]

    def _gelu(self, name: str) -> str:
        gate = self._node("Add", self._node("Erf", self._node("Div", name, self._real(2**0.5))), self._real(1))
        return self._node("Mul", self._node("Mul", name, gate), self._real(0.5))

    def _tokens(self, name: str, tokens: int, channels: int) -> Value:
        return Value(self._reshape(name, -1, tokens, channels), tokens, channels)

    def _reshape(self, name: str, *shape: int) -> str:
        return self._node("Reshape", name, np.array(shape, np.int64))

    def _real(self, value: np.ndarray | float) -> np.ndarray:
        return np.asarray(value, np.float16 if self.half else np.float32)

    def _node(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                self._constants.append(numpy_helper.from_array(value, f"constant_{len(self._constants)}"))
            names.append(value if isinstance(value, str) else self._constants[-1].name)
        name = f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], name=name, **attributes))
        return name
