"""Runs a graph on the CPU with the operators behaving as those of ONNX Runtime's CUDA provider do.

- TopK sorts in a buffer of fixed size, whose spare slots hold the lowest finite value and an index that was never
  set. Those outrank -inf. In rows of more than 256 scores, it takes equal scores in the order of its threads.
- ReduceMax starts from the lowest finite value.
- RoiAlign divides by the number of samples, even if that is 0.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from support.models import session

_DOMAIN = "emulated"
_THREADS = 256
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_HEADER = f'<domain: "{_DOMAIN}", opset_import: ["": 18]>'
_FUNCTIONS = (
    """
    PowerOfTwoAbove (size) => (power) {
        powers = Constant <value_ints = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]> ()
        most = Constant <value_ints = [4096]> ()
        fits = GreaterOrEqual (powers, size)
        candidates = Where (fits, powers, most)
        power = ReduceMin (candidates)
    }""",
    """
    TopK (scores, k, lowest, threads) => (values, indices) {
        zero = Constant <value_int = 0> ()
        one = Constant <value_int = 1> ()
        width = Shape <start = -1> (scores)
        count = Squeeze (width)
        positions = Range (zero, count, one)
        thread = Mod (positions, threads)
        unused, visited = TopK <largest = 0> (thread, width)
        in_visited_order = Gather <axis = -1> (scores, visited)
        chosen, chosen_visits = TopK (in_visited_order, k)
        chosen_indices = Gather (visited, chosen_visits)

        block = Constant <value_ints = [256]> ()
        least_buffer = Constant <value_ints = [512]> ()
        is_bitonic = LessOrEqual (width, block)
        bitonic_buffer = emulated.PowerOfTwoAbove (width)
        bitonic_spare = Sub (bitonic_buffer, width)
        aligned_k = emulated.PowerOfTwoAbove (k)
        radix_buffer = Max (aligned_k, least_buffer, k)
        radix_spare = Sub (radix_buffer, k)
        spare = Where (is_bitonic, bitonic_spare, radix_spare)

        rows = Shape <end = -1> (scores)
        spare_shape = Concat <axis = 0> (rows, spare)
        spare_values = Expand (lowest, spare_shape)
        leftovers = Constant <value_ints = [1099511627776, 1, -1099511627776, 0, 7]> ()
        kinds = Size (leftovers)
        spare_count = Squeeze (spare)
        slots = Range (zero, spare_count, one)
        kind = Mod (slots, kinds)
        unset = Gather (leftovers, kind)
        spare_indices = Expand (unset, spare_shape)
        buffer_values = Concat <axis = -1> (chosen, spare_values)
        buffer_indices = Concat <axis = -1> (chosen_indices, spare_indices)
        values, slot = TopK (buffer_values, k)
        indices = GatherElements <axis = -1> (buffer_indices, slot)
    }""",
    """
    AtLeast (largest, lowest) => (result) {
        result = Max (largest, lowest)
    }""",
    """
    NanWhereEmpty (pooled, boxes) => (result) {
        low, high = Split <axis = 1, num_outputs = 2> (boxes)
        sides = Sub (high, low)
        second_axis = Constant <value_ints = [1]> ()
        shortest = ReduceMin <keepdims = 0> (sides, second_axis)
        zero = Constant <value_float = 0.0> ()
        nan = Div (zero, zero)
        is_empty = LessOrEqual (shortest, zero)
        map_axes = Constant <value_ints = [1, 2, 3]> ()
        by_row = Unsqueeze (is_empty, map_axes)
        result = Where (by_row, nan, pooled)
    }""",
)


def emulated_session(model, ties=True):
    """A session of `emulated(model, ties)`."""
    return session(emulated(model, ties))


def emulated(model, ties=True):
    """The bytes of `model` (a path, bytes or an ir.Model, which is changed), flattened and rewritten as above.

    Without `ties`, TopK keeps ONNX's order of equal scores, which only the bodies for CUDA restore there.
    """
    if not isinstance(model, ir.Model):
        model = ir.from_proto(onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model))
    passes.InlinePass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "TopK" and node.attributes.get_int("largest", 1):
            _emulate_top_k(node, _THREADS if ties else 2**40)
        elif node.op_type == "ReduceMax" and node.inputs[0].dtype in _FLOATS:
            _follow(node, "AtLeast", _lowest(node))
        elif node.op_type == "RoiAlign" and _may_have_no_samples(node):
            _follow(node, "NanWhereEmpty", node.inputs[1])
    for text in _FUNCTIONS:
        function = ir.serde.deserialize_function(onnx.parser.parse_function(_HEADER + text))
        function.opset_imports[_DOMAIN] = 1
        model.functions[function.identifier()] = function
    model.opset_imports[_DOMAIN] = 1
    passes.InlinePass()(model)
    passes.RemoveUnusedFunctionsPass()(model)
    # onnx-ir numbers new values afresh in each graph, and ONNX Runtime refuses a loop that reuses an outer name.
    for number, value in enumerate(value for node in model.graph.all_nodes() for value in node.outputs):
        if value.name.startswith("val_"):
            value.name = f"{_DOMAIN}_{number}"
    passes.NameFixPass()(model)
    return ir.to_proto(model).SerializeToString()


def _emulate_top_k(node, threads):
    inputs = [*node.inputs, _lowest(node), _constant(node, np.int64(threads))]
    call = ir.node("TopK", inputs, domain=_DOMAIN, num_outputs=2)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [call], node.outputs, call.outputs)


def _may_have_no_samples(node):
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    return mode == "half_pixel" and not node.attributes.get_int("sampling_ratio", 0)


def _follow(node, function, operand):
    """Pass the output of `node` through one of our functions."""
    again = ir.node(node.op_type, node.inputs, dict(node.attributes))
    call = ir.node(function, [again.outputs[0], operand], domain=_DOMAIN)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [again, call], node.outputs, call.outputs)


def _lowest(node):
    return _constant(node, np.finfo(node.inputs[0].dtype.numpy()).min)


def _constant(before, value):
    constant = ir.node("Constant", [], {"value": ir.tensor(np.asarray(value))})
    before.prepend(constant)
    return constant.outputs[0]
