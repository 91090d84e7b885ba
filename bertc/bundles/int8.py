"""Quantise an ONNX graph's weights and activations to 8 bits.

onnxruntime's dynamic quantiser uses one scale per batch, so a sentence's result would depend on the rest of
the batch. Here, activations have a scale per token, and weights have a scale per output channel.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper
from onnx.helper import make_node, make_opsetid

from bertc.bundles.onnx_encoder import ONNXRUNTIME, open_session

INT8_MAX = 127
EPSILON = np.float32(1e-20)
# GELU is never below -0.17, so a low zero point leaves more of the 256 levels for positive values.
GELU_ZERO_POINT, GELU_MIN_MAGNITUDE = 16, 0.17


def _collect_activations(
    model: ModelProto, inputs: Mapping[str, NDArray], names: Iterable[str]
) -> dict[str, NDArray]:
    """Run the graph on `inputs`, and return the values called `names`, each as [tokens, channels]."""
    outputs, names = model.graph.output, list(names)
    output_count = len(outputs)
    outputs.extend([ValueInfoProto(name=name) for name in names if name != outputs[0].name])
    session = open_session(model.SerializeToString())
    del outputs[output_count:]
    values = session.run(
        names, {value_info.name: inputs[value_info.name] for value_info in model.graph.input}
    )
    return {name: value.reshape(-1, value.shape[-1]) for name, value in zip(names, values, strict=True)}


def quantise_graph(model: ModelProto, inputs: Mapping[str, NDArray], vocabulary_size: int) -> NDArray:
    """Replace the embedding and each weight MatMul with 8-bit versions, in place.

    `inputs` calibrate the channels' magnitudes, which hardly depend on the text. Returns the graph's output
    for `inputs` before quantisation, as [tokens, channels].
    """
    graph, rewriter = model.graph, _GraphRewriter(model)
    activations = _collect_activations(model, inputs, [graph.output[0].name, *rewriter.weight_names])
    _split_matmuls(model, rewriter)
    for node in graph.node:
        first_input, second_input = [*node.input, "", ""][:2]
        if node.op_type == "MatMul" and second_input in rewriter.tensors:
            rewriter.quantise_matmul(first_input, second_input, node.output[0], activations[first_input])
        elif node.op_type == "Gather" and rewriter.get_row_count(first_input) == vocabulary_size:
            rewriter.quantise_embedding(first_input, second_input, node.output[0])
        elif (
            node.op_type == "Add"
            and first_input in rewriter.bias_corrections
            and second_input in rewriter.tensors
        ):
            bias = rewriter.add_constant(
                f"{first_input}.bias",
                rewriter.get_tensor(second_input) + rewriter.bias_corrections[first_input],
            )
            rewriter.add_node("Add", [first_input, bias], node.output[0])
        else:
            rewriter.nodes.append(node)
    used_names = {name for node in rewriter.nodes for name in node.input}
    del graph.node[:], graph.initializer[:]
    graph.node.extend(rewriter.nodes)
    graph.initializer.extend(tensor for name, tensor in rewriter.tensors.items() if name in used_names)
    if all(opset.domain != ONNXRUNTIME for opset in model.opset_import):
        model.opset_import.append(make_opsetid(ONNXRUNTIME, 1))
    return activations[graph.output[0].name]


def _split_matmuls(model: ModelProto, rewriter: "_GraphRewriter") -> None:
    """Replace a weight MatMul that only feeds an even Split of its channels with one for each part."""
    nodes = list(model.graph.node)
    use_counts = Counter(name for node in nodes for name in node.input)
    splits = {
        node.input[0]: node
        for node in nodes
        if node.op_type == "Split"
        and len(node.input) == 1
        and any(item.name == "axis" and item.i in (-1, 2) for item in node.attribute)
    }
    for node in list(nodes):
        split = splits.get(node.output[0]) if use_counts[node.output[0]] == 1 else None
        if split and node.op_type == "MatMul" and node.input[1] in rewriter.tensors:
            weights = np.split(rewriter.get_tensor(node.input[1]), len(split.output), 1)
            nodes.remove(node)
            index = nodes.index(split)
            nodes[index : index + 1] = [
                make_node("MatMul", [node.input[0], rewriter.add_constant(f"{name}.weight", weight)], [name])
                for name, weight in zip(split.output, weights, strict=True)
            ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)


class _GraphRewriter:
    def __init__(self, model: ModelProto) -> None:
        self.tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes: list[NodeProto] = []
        self.gelu_outputs = {node.output[0] for node in model.graph.node if node.op_type == "Gelu"}
        self.weight_names: dict[str, list[str]] = defaultdict(list)
        """Maps each activation to the weights that it is multiplied by."""
        for node in model.graph.node:
            if node.op_type == "MatMul" and node.input[1] in self.tensors:
                self.weight_names[node.input[0]].append(node.input[1])
        self.smoothing_factors: dict[str, NDArray] = {}
        """Maps each quantised activation to the multipliers of its weights' rows."""
        self.bias_corrections: dict[str, NDArray] = {}
        """Maps each MatMul output to its mean weight quantisation error, which is added to the bias."""

    def quantise_matmul(
        self, input_name: str, weight_name: str, output_name: str, activations: NDArray
    ) -> None:
        if input_name not in self.smoothing_factors:
            self.smoothing_factors[input_name] = (
                self._quantise_gelu(input_name)
                if input_name in self.gelu_outputs
                else self._quantise_smoothed(input_name, activations)
            )
        weight = self.get_tensor(weight_name) * self.smoothing_factors[input_name]
        # CPUs without VNNI sum the products of two adjacent rows in 16 bits, which must not overflow.
        pair_sums = np.add.reduceat(weight, np.arange(0, len(weight), 2))
        scale = (np.maximum(np.abs(weight).max(0), np.abs(pair_sums).max(0)) + EPSILON) / INT8_MAX
        quantised = np.rint(weight / scale)
        self.bias_corrections[output_name] = activations.mean(0) @ (
            (weight - quantised * scale) / self.smoothing_factors[input_name]
        )
        weights = self.add_constant(f"{output_name}.int8s", quantised.astype(np.int8))
        inputs = [
            f"{input_name}.int8",
            weights,
            f"{input_name}.scale",
            self.add_constant(f"{output_name}.step", scale),
            f"{input_name}.zero",
        ]
        # With standard operators, the scaling would take three more passes over the output.
        self.add_node("MatMulIntegerToFloat", inputs, output_name, domain=ONNXRUNTIME)

    def quantise_embedding(self, weight_name: str, ids_name: str, output_name: str) -> None:
        embedding = self.get_tensor(weight_name)
        scale = (np.abs(embedding).max(1, keepdims=True) + EPSILON) / INT8_MAX
        quantised = self.add_constant(f"{weight_name}.int8", np.rint(embedding / scale).astype(np.int8))
        rows = self.add_node("Gather", [quantised, ids_name], f"{output_name}.rows")
        scales = self.add_node(
            "Gather", [self.add_constant(f"{weight_name}.step", scale), ids_name], f"{output_name}.steps"
        )
        self.add_node(
            "Mul",
            [self.add_node("Cast", [rows], f"{output_name}.floats", to=TensorProto.FLOAT), scales],
            output_name,
        )

    def _quantise_smoothed(self, input_name: str, activations: NDArray) -> NDArray:
        """Move part of the scale of outlier channels, up to 30x in BERT, to the weights (SmoothQuant)."""
        activation_rms = np.sqrt(np.square(activations).mean(0))
        weight_max = np.max(
            [np.abs(self.get_tensor(name)).max(1) for name in self.weight_names[input_name]], 0
        )
        activation_rms, weight_max = (
            np.maximum(magnitudes, magnitudes.mean() / 8 + EPSILON)
            for magnitudes in (activation_rms, weight_max)
        )
        factors = np.sqrt(activation_rms / weight_max)
        smoothed = self.add_node(
            "Mul",
            [input_name, self.add_constant(f"{input_name}.smoothing", 1 / factors)],
            f"{input_name}.smooth",
        )
        self._quantise_per_token(
            input_name, smoothed, self.add_node("Abs", [smoothed], f"{input_name}.size"), EPSILON, 128
        )
        return factors[:, None]

    def _quantise_gelu(self, input_name: str) -> NDArray:
        self._quantise_per_token(
            input_name,
            input_name,
            input_name,
            GELU_MIN_MAGNITUDE * (255 - GELU_ZERO_POINT) / GELU_ZERO_POINT,
            GELU_ZERO_POINT,
        )
        return np.ones(1, np.float32)

    def _quantise_per_token(
        self,
        input_name: str,
        values: str,
        magnitudes: str,
        min_magnitude: float | np.float32,
        zero_point: int,
    ) -> None:
        """Scale each token so that the maximum of its `magnitudes` and `min_magnitude` maps to 255."""
        max_magnitude = self.add_node(
            "ReduceMax",
            [magnitudes, self.add_constant("int8.channels", np.array([-1]))],
            f"{input_name}.largest",
        )
        max_magnitude = self.add_node(
            "Max",
            [max_magnitude, self.add_constant(f"{input_name}.least", np.float32(min_magnitude))],
            f"{input_name}.top",
        )
        scale = self.add_node(
            "Div",
            [max_magnitude, self.add_constant(f"{input_name}.levels", np.float32(255 - zero_point))],
            f"{input_name}.scale",
        )
        inputs = [
            self.add_node("Div", [values, scale], f"{input_name}.steps"),
            self.add_constant("int8.one", np.float32(1)),
        ]
        self.add_node(
            "QuantizeLinear",
            [*inputs, self.add_constant(f"{input_name}.zero", np.uint8(zero_point))],
            f"{input_name}.int8",
        )

    def add_node(self, operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(make_node(operator, inputs, [output], **attributes))
        return output

    def add_constant(self, name: str, value: NDArray | np.generic) -> str:
        self.tensors[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def get_tensor(self, name: str) -> NDArray:
        return numpy_helper.to_array(self.tensors[name])

    def get_row_count(self, name: str) -> int:
        return self.tensors[name].dims[0] if name in self.tensors else 0
