"""Running an exported file as a `Recording` ran its model: on the same images, and with the same planted values."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.frameworks.live.recording import PerImage, Recording, row_counts
from rpnkit.reference.rows import pad_rows
from rpnkit.runtime.backends.onnx_runner import check_available
from rpnkit.runtime.cores import cores

Arrays = Mapping[str, NDArray[Any]]

_PLANTED = "planted_"


class RunFailed(Exception):
    """Its text is a clause that says what failed."""


class PlantedFile:
    def __init__(self, content: bytes, shown: Sequence[str] | None = None) -> None:
        """`shown` names the inner tensors to return. By default they are those that a recording holds."""
        self._content, self._shown = content, shown
        self._session: Any = None

    def run_on(self, inputs: Arrays, recording: Recording) -> Arrays:
        """The outputs and the shown tensors for `inputs`, with the planted values of `recording`."""
        if self._session is None:
            shown = self._shown or [*recording.tensors, *row_counts(recording.spec).values()]
            self._session = _open(_cut_for_planting(self._content, recording, shown))
        given = {**inputs, **_planted_arrays(recording)}
        feeds = {value.name: given[value.name] for value in self._session.get_inputs()}
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            operator = re.search(r"while running (\w+) node", str(error))
            raise RunFailed(f"it fails in {operator[1]}" if operator else f"it fails: {_brief(error)}") from error

    def run(self, recording: Recording) -> dict[str, PerImage]:
        """The file's values of the tensors that `recording` holds."""
        outputs = self.run_on({name: tensor.numpy() for name, tensor in recording.inputs.items()}, recording)
        parts: dict[str, PerImage] = {name: list(torch.from_numpy(array)) for name, array in outputs.items()}
        for name, counts in row_counts(recording.spec).items():
            if name in parts:
                parts[name] = [rows[:count] for rows, count in zip(parts[name], outputs[counts], strict=False)]
        # A feature map that no head reads is not in the file.
        parts = {name: maps for name, maps in recording.tensors.items() if name.startswith("features_")} | parts
        if wrong := [name for name in recording.tensors if len(parts[name]) != len(recording.tensors[name])]:
            raise RunFailed(f"{wrong[0]} has a batch of {len(parts[wrong[0]])}")
        return parts


def _planted_arrays(recording: Recording) -> Arrays:
    """Each under two names, since a post-processor takes them as its own inputs."""
    spec, arrays = recording.spec, {}
    for name, parts in recording.planted.items():
        rows = spec.proposals.output_size if name in row_counts(spec) else len(parts[0])
        arrays[name] = arrays[_PLANTED + name] = pad_rows(parts, rows)[0].numpy()
    return arrays


def _cut_for_planting(content: bytes, recording: Recording, shown: Sequence[str]) -> bytes:
    """A copy that also returns the `shown` tensors, and whose stages read the planted ones from new inputs."""
    model = onnx.ModelProto.FromString(content)
    graph = model.graph
    given = {value.name for value in graph.input}
    planted = [name for name in recording.planted if name not in given]
    for node in graph.node:
        node.input[:] = [_PLANTED + name if name in planted else name for name in node.input]
    for name in planted:
        shape = [None] * (recording.planted[name][0].ndim + 1)
        graph.input.append(onnx.helper.make_tensor_value_info(_PLANTED + name, onnx.TensorProto.FLOAT, shape))
    written = {name for node in graph.node for name in node.output}
    for name in sorted(set(shown) - given - {value.name for value in graph.output}):
        if name not in written and f"{name}_fp16" in written:  # only other half-precision layers read it
            graph.node.append(onnx.helper.make_node("Cast", [f"{name}_fp16"], [name], to=onnx.TensorProto.FLOAT))
        elif name not in written and name.startswith("features_"):
            continue
        graph.output.add(name=name)
    return model.SerializeToString()


def _open(content: bytes) -> Any:
    onnxruntime = check_available(None)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.log_severity_level = 4  # a failure comes as an exception too
    options.enable_mem_pattern = False  # each trial has another shape
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch needs the cores in between
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot load the exported file, so it was not kept: {_brief(error)}. "
            "Replace that operator in the model, or upgrade onnxruntime."
        ) from error


def _brief(error: Exception) -> str:
    return f"{' '.join(str(error).split()).rpartition(' : ')[2].rstrip('.'):.300}"
