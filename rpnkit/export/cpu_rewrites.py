"""What the graph passes for a CPU share. Each calls functions that also have a plain body, for every GPU."""

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.export.tracing import OPSET
from rpnkit.spec import DOMAIN


def add_bodies(model: ir.Model, name: str, inputs: str, outputs: str, *, cpu: str, gpu: str) -> None:
    """Define the function `name` by two bodies. All is in ONNX's text format."""
    header = f'<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>'
    for full_name, body in ((name, cpu), (f"{name}_gpu", gpu)):
        text = f"{header} {full_name} ({inputs}) => ({outputs}) {{ {body} }}"
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        model.functions[function.identifier()] = function


def is_operator(node: ir.Node, *names: str) -> bool:
    return not node.domain and node.op_type in names


def kernel_of(node: ir.Node) -> tuple[int, ...] | None:
    """The window of a MaxPool, or of a Conv with stored float32 weights."""
    if is_operator(node, "MaxPool"):
        return tuple(node.attributes.get_ints("kernel_shape", ()))
    weights = node.inputs[1] if is_operator(node, "Conv") else None
    if weights is None or weights.const_value is None or weights.const_value.dtype != ir.DataType.FLOAT:
        return None
    return weights_of(node).shape[2:]


def centred_stride(node: ir.Node) -> int | None:
    """The stride of a Conv or MaxPool that takes both sides of any map to ceil(side / stride)."""
    kernel, attributes = kernel_of(node), node.attributes
    if kernel is None or len(kernel) != 2 or kernel[0] != kernel[1] or kernel[0] % 2 == 0:
        return None
    strides = set(attributes.get_ints("strides", (1,)))
    is_centred = (
        len(strides) == 1
        and set(attributes.get_ints("pads", (0,))) == {kernel[0] // 2}
        and set(attributes.get_ints("dilations", (1,))) == {1}
        and not attributes.get_int("ceil_mode", 0)
    )
    return strides.pop() if is_centred else None


def is_dense_convolution(node: ir.Node, kernel: int) -> bool:
    """Whether it has stored float32 weights of `kernel` x `kernel`, and no groups."""
    return (
        is_operator(node, "Conv") and kernel_of(node) == (kernel, kernel) and node.attributes.get_int("group", 1) == 1
    )


def weights_of(convolution: ir.Node) -> NDArray[np.float32]:
    weights = convolution.inputs[1]
    assert weights is not None and weights.const_value is not None
    return weights.const_value.numpy()
