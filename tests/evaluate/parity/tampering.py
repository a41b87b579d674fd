"""Wrong answers, and wrong models made cheaply from right ones."""

import json
from dataclasses import replace

import numpy as np
import onnx

from rpnkit.spec import METADATA_KEY


def taken(rows, order):
    return rows[order]


def changed(rows, name, row, by):
    values = getattr(rows, name).copy()
    values[row] += by
    return replace(rows, **{name: values})


def swapped(rows, row):
    order = np.arange(len(rows))
    order[[row, row + 1]] = row + 1, row
    return taken(rows, order)


def dropped(rows, row):
    return taken(rows, np.delete(np.arange(len(rows)), row))


def duplicated(rows, row):
    """The count stays, so the last row goes."""
    return taken(rows, np.insert(np.arange(len(rows)), row, row)[:-1])


WRONG_ROWS = {
    "swapped": swapped,
    "dropped": dropped,
    "duplicated": duplicated,
    "shifted": lambda rows, row: changed(rows, "boxes", row, 0.002),
    "rescored": lambda rows, row: changed(rows, "scores", row, 2e-5),
    "cut short": lambda rows, row: taken(rows, slice(row)),
}


def scaled(model, tensor, factor, path):
    """A copy in which whatever computes `tensor` gives it times `factor`. Its metadata stays."""
    proto = onnx.load(model)
    place, node = next((place, node) for place, node in enumerate(proto.graph.node) if tensor in node.output)
    node.output[list(node.output).index(tensor)] = "before_fault"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "fault"))
    proto.graph.node.insert(place + 1, onnx.helper.make_node("Mul", ["before_fault", "fault"], [tensor]))
    onnx.save(proto, path)
    return path


def relabelled(model, part, changes, path):
    """A copy whose metadata has `changes` in that `part` of its spec, or at its top level. Its graph stays."""
    proto = onnx.load(model)
    (entry,) = (entry for entry in proto.metadata_props if entry.key == METADATA_KEY)
    spec = json.loads(entry.value)
    entry.value = json.dumps(spec | ({part: spec[part] | changes} if part else changes))
    onnx.save(proto, path)
    return path


def with_outputs_changed(model, change):
    """Make a loaded `model` pass its outputs through `change`, which edits them in place."""
    infer = model.infer

    def tampered(arrays):
        change(outputs := infer(arrays))
        return outputs

    model.infer = tampered
    return model
