"""The pixel range, channel order and layout that an ONNX graph expects, read from the graph itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

# Operators that can precede the first learned layer.
_PREPROCESSING_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "BatchNormalization", "Cast", "CastLike", "Clip", "Identity", "Resize", "Pad"),
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Slice", "Split", "Concat"),
}
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_METADATA_RANGES = {"nominalrange_0_255": (0, 255), "normalized_0_1": (0, 1), "normalized_1_1": (-1, 1)}
# The largest filter of the trained first layers that were measured has an L1 norm of 1.8 to 58.
_MIN_FILTER_NORM = 0.25

PixelRange = tuple[int, int]  # The input values of black and of white.


@dataclass(frozen=True)
class InputConvention:
    pixel_range: PixelRange | None = None  # None where the graph shows no normalisation of its own.
    evidence: str = ""  # For `pixel_range`, as a clause for messages.
    is_bgr: bool = False
    is_channels_last: bool = False
    is_integer: bool = False
    has_small_filters: bool = False  # A division by 255 or by the std in 0-255 units may be folded into them.


def list_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters also list the weights as inputs."""
    weight_names = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weight_names]


def iter_external_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from filter(uses_external_data, graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from filter(uses_external_data, [attribute.t, *attribute.tensors])
        for subgraph in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
            yield from iter_external_tensors(subgraph)


def detect_input_convention(model: onnx.ModelProto, directory: Path, size: Sequence[int] | None) -> InputConvention:
    """`directory` holds the model's external data, and `size` fills a dynamic height and width."""
    inputs = list_inputs(model.graph)
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) not in (0, 4):
        return InputConvention()
    shape = [dimension.dim_value for dimension in inputs[0].type.tensor_type.shape.dim] or [0] * 4
    is_channels_last = shape[3] == 3 and shape[1] != 3
    height, width = size or (224, 224)
    default_shape = [1, height, width, 3] if is_channels_last else [1, 3, height, width]
    shape = [extent if extent > 0 else default for extent, default in zip(shape, default_shape, strict=True)]
    if shape[3 if is_channels_last else 1] != 3:
        return InputConvention()
    probe = _PreprocessingProbe(model, directory, shape, is_channels_last)
    pixel_range, evidence = probe.find_pixel_range(), "normalises its input itself"
    is_bgr = pixel_range is not None and probe.is_bgr(pixel_range[1])
    metadata = {entry.key.lower(): entry.value.lower() for entry in model.metadata_props}
    if stated_range := _METADATA_RANGES.get(metadata.get("image.nominalpixelrange", "")):
        pixel_range, evidence = stated_range, "states its input range in its metadata"
    if stated_format := metadata.get("image.bitmappixelformat"):
        is_bgr = stated_format.startswith("bgr")
    if is_integer := np.issubdtype(probe.dtype, np.integer):
        pixel_range, evidence = (-128, 127) if probe.dtype == np.int8 else (0, 255), f"has a {probe.dtype} input"
    has_small_filters = pixel_range is None and probe.has_small_filters()
    return InputConvention(pixel_range, evidence, is_bgr, is_channels_last, bool(is_integer), has_small_filters)


class _PreprocessingProbe:
    """Runs the graph up to its first learned layer on uniform images, whichever operators it normalises with."""

    def __init__(self, model: onnx.ModelProto, directory: Path, shape: list[int], is_channels_last: bool) -> None:
        self._model, self._directory, self._shape = model, directory, shape
        self._channel_shape = (3,) if is_channels_last else (3, 1, 1)
        (self._input,) = list_inputs(model.graph)
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(self._input.type.tensor_type.elem_type)
        self._layer, self._layer_input = self._find_first_layer()
        self._session = None if self._layer_input == self._input.name else self._build_session(self._layer_input)

    def find_pixel_range(self) -> PixelRange | None:
        if self._session is None:
            return None
        black = self._evaluate_colour(0)
        gain = float(np.median(np.abs(self._evaluate_colour(1) - black)))
        if not gain > 0:
            return None
        subtracted_mean = float(np.median(np.abs(black))) / gain  # In the input's units.
        if gain < 1 / 30 or subtracted_mean > 30:
            return 0, 255
        return (0, 1) if (0.3 < subtracted_mean < 0.7 and gain > 0.9) or gain > 200 else None

    def is_bgr(self, white: int) -> bool:
        """Whether the graph subtracts ImageNet's mean in blue, green, red order."""
        rgb, bgr = (
            np.abs(self._evaluate_colour(white * mean)).mean() for mean in (_IMAGENET_MEAN, _IMAGENET_MEAN[::-1])
        )
        return bool(bgr < rgb / 3)

    def has_small_filters(self) -> bool:
        if self._layer is None or self._layer.op_type != "Conv":
            return False
        (filters,) = self._build_session(self._layer.input[1]).run(None, self._build_feed(0))
        return bool(np.abs(filters).reshape(len(filters), -1).sum(axis=1).max() < _MIN_FILTER_NORM)

    def _find_first_layer(self) -> tuple[onnx.NodeProto | None, str]:
        """Return the first node that does more than preprocess pixels, and the name of the pixels that it takes."""
        pixel_names = {self._input.name}
        for node in self._model.graph.node:
            name = next((name for name in node.input if name in pixel_names), None)
            if name and node.op_type in _PREPROCESSING_OPERATORS:
                pixel_names.update(node.output)
            elif name and node.op_type not in ("Shape", "Size"):
                return node, name
        output_name = self._model.graph.output[0].name
        return None, output_name if output_name in pixel_names else self._input.name

    def _build_session(self, output_name: str) -> Any:
        """Return a session for only the nodes and weights that `output_name` depends on."""
        required_names, nodes = {output_name}, []
        for node in reversed(self._model.graph.node):
            if required_names.intersection(node.output):
                required_names.update(node.input)
                nodes.append(node)
        weights = [tensor for tensor in self._model.graph.initializer if tensor.name in required_names]
        cast = onnx.helper.make_node("Cast", [output_name], ["vpreid_probe"], to=onnx.TensorProto.FLOAT)
        output = onnx.helper.make_tensor_value_info("vpreid_probe", onnx.TensorProto.FLOAT, None)
        graph = onnx.helper.make_graph([*nodes[::-1], cast], "probe", [self._input], [output], weights)
        for tensor in list(iter_external_tensors(graph)):
            load_external_data_for_tensor(tensor, str(self._directory))
            tensor.data_location = onnx.TensorProto.DEFAULT
        model = onnx.helper.make_model(
            graph,
            opset_imports=self._model.opset_import,
            ir_version=max(4, self._model.ir_version),
            functions=self._model.functions,
        )
        return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def _build_feed(self, colour: float | NDArray[np.float64]) -> dict[str, NDArray[Any]]:
        channels = np.broadcast_to(colour, 3).reshape(self._channel_shape)
        return {self._input.name: np.broadcast_to(channels, self._shape).astype(self.dtype, order="C")}

    def _evaluate_colour(self, colour: float | NDArray[np.float64]) -> NDArray[np.float32]:
        assert self._session
        return self._session.run(None, self._build_feed(colour))[0]
