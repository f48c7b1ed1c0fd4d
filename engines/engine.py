"""The one interface that a library implements to be a back end."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import numpy as np
from safetensors.numpy import load_file

from ..core.errors import RoadsceneError
from ..models import manifest as files
from ..models.familiarity import Familiarity
from ..models.manifest import ModelFolder
from ..models.reference import Precision

# At most one batch in. The result may have rows to spare, and is good until the next call.
Engine = Callable[[np.ndarray], np.ndarray]
PartName = Literal["trunk", "tip"]


class UnavailableError(RoadsceneError):
    """This machine lacks a back end's library or hardware."""


class Part(NamedTuple):
    """The trunk or the tip of a model, as an engine is to run it."""

    model: ModelFolder
    name: PartName
    precision: Precision
    batch: int

    @property
    def graph_file(self) -> str:
        """The tip has no INT8 graph: it changes on the vehicle, where nothing could qualify it."""
        if self.name == "tip":
            return files.TIP_GRAPH
        return files.TRUNK_INT8_GRAPH if self.precision == "int8" else files.TRUNK_GRAPH

    @property
    def key(self) -> tuple[object, ...]:
        """What an engine built from it depends on."""
        stored = self.model.manifest.files
        key = stored.get(self.graph_file), self.precision, self.batch
        return (*key, stored[files.FAMILIARITY]) if self.is_watchful else key

    @property
    def is_watchful(self) -> bool:
        """Whether it is the tip of `graph.watchful_tip`."""
        return self.name == "tip" and self.precision == "fp16" and self.model.has(files.FAMILIARITY)

    def weights(self) -> dict[str, np.ndarray]:
        return load_file(self.model.file(files.TRUNK_WEIGHTS if self.name == "trunk" else files.TIP_WEIGHTS))

    def half_graph(self, layer_norm_operator: bool = True) -> bytes:
        """Made from the weights when wanted, so that a bundle need not carry it."""
        from .onnx_graph import OnnxOps, tip_graph, trunk_graph, watchful_tip_graph

        model, ops = self.model, OnnxOps(half=True, layer_norm_operator=layer_norm_operator)
        if self.name == "trunk":
            graph = trunk_graph(self.weights(), model.architecture, ops)
        elif familiarity := Familiarity.of(model):
            graph = watchful_tip_graph(self.weights(), model.architecture, model.schema, familiarity, ops)
        else:
            graph = tip_graph(self.weights(), model.architecture, model.schema, ops)
        return graph.SerializeToString()


class Library(Protocol):
    """Making one raises `UnavailableError` where it cannot run."""

    on_gpu: bool

    def load(self, part: Part) -> Engine: ...
