"""A model repository for Triton Inference Server."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rpnkit.errors import InputError, require
from rpnkit.files import StrPath, check_outputs, write_files
from rpnkit.runtime.formats import onnx_file
from rpnkit.runtime.formats.sidecar import is_engine, read_engine, sidecar_path
from rpnkit.runtime.serving.tensors import ANY, Shapes, Tensor, expected_tensors, full_size, onnx_tensors, usual_shapes
from rpnkit.spec import METADATA_KEY, ModelSpec, limits

DEFAULT_MAX_BATCH = 8  # for an ONNX file, which takes any
_TYPES = {"float32": "TYPE_FP32", "float16": "TYPE_FP16", "int32": "TYPE_INT32"}
_LABELS, _SIZES = "labels.txt", "image_sizes"


@dataclass(frozen=True)
class Package:
    folder: Path
    max_batch: int
    notes: list[str]  # what the server must be for this model to load


@dataclass(frozen=True)
class _Served:
    spec: ModelSpec
    platform: str
    files: dict[str, bytes]
    tensors: dict[str, Tensor]
    warm_up: Shapes
    max_batch: int
    notes: list[str]


def write_repository(
    model: StrPath, repository: StrPath, *, name: str | None = None, max_batch: int | None = None
) -> Package:
    """Add an ONNX file or an engine to `repository`, as version 1 of the model `name`: by default its file's stem."""
    require("tritonclient", "export", "Writing a Triton model repository")
    from google.protobuf import text_format

    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", Path(model).stem).lstrip(".") if name is None else name
    if not re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"The model name {name!r} cannot be a folder and part of a URL. Pass --name, as in detector.")
    if max_batch is not None and not 1 <= max_batch <= limits.MAX_BATCH:
        raise InputError(f"--max-batch is {max_batch}, but must be 1 to {limits.MAX_BATCH}.")
    folder = Path(repository, name)
    if others := [path for path in folder.glob("[0-9]*") if path.name.isdigit() and path.name != "1"]:
        raise InputError(f"{others[0]} is another version, which the new config may not fit. Pass another --name.")
    served = _engine(model, max_batch) if is_engine(model) else _onnx(model, max_batch)

    files = {f"1/{file}": content for file, content in served.files.items()}
    files[f"warmup/{_SIZES}"] = np.array(full_size(served.spec, served.warm_up), "<i4").tobytes()
    if served.spec.detections:
        files[_LABELS] = "".join(f"{label}\n" for label in _labels(served.spec)).encode()
    files["config.pbtxt"] = text_format.MessageToString(
        _config(name, served), use_short_repeated_primitives=True
    ).encode()
    check_outputs((folder / file for file in files), [model, sidecar_path(model)])
    write_files({folder / file: content for file, content in reversed(files.items())})  # the config lands last
    return Package(folder, served.max_batch, served.notes)


def spec_from_config(config: Mapping[str, Any]) -> ModelSpec:
    """For a client: the spec in a served model's config, as JSON data."""
    if not (entry := config.get("parameters", {}).get(METADATA_KEY)):
        raise InputError(f"The config of {config.get('name')!r} holds no spec. Write it with `rpnkit package`.")
    return onnx_file.spec_from_metadata({METADATA_KEY: entry["string_value"]}, f"The config of {config.get('name')!r}")


def _onnx(path: StrPath, max_batch: int | None) -> _Served:
    proto = onnx_file.read_proto(path)
    spec = onnx_file.spec_from_metadata({entry.key: entry.value for entry in proto.metadata_props}, path)
    tensors, files = onnx_tensors(spec, proto.graph, str(path)), {"model.onnx": Path(path).read_bytes()}
    return _Served(spec, "onnxruntime_onnx", files, tensors, usual_shapes(spec), max_batch or DEFAULT_MAX_BATCH, [])


def _engine(path: StrPath, max_batch: int | None) -> _Served:
    engine, sidecar = read_engine(path)
    least = sidecar.profile["image_sizes"].min[0]
    if least > 1 or (max_batch or 1) > sidecar.max_batch:
        raise InputError(
            f"{path} takes batches of {least} to {sidecar.max_batch}, but the server would form them of 1 to "
            f"{max_batch or sidecar.max_batch}. Rebuild it with --max-batch {max_batch or sidecar.max_batch}."
        )
    tensors = expected_tensors(sidecar.model)
    for name, shapes in sidecar.profile.items():
        dims = tuple(low if low == high else ANY for low, high in zip(shapes.min[1:], shapes.max[1:], strict=False))
        wanted = tensors[name].dims
        if len(dims) != len(wanted) or any(b not in (a, ANY) for a, b in zip(dims, wanted, strict=True)):
            raise InputError(f"The profile of {name} in {sidecar_path(path)} does not fit the model. Build it again.")
        tensors[name] = Tensor(tensors[name].dtype, dims)
    note = (
        f"An engine loads only in the TensorRT version that built it, here {sidecar.tensorrt_version}, and on the same "
        f"kind of GPU ({sidecar.gpu}). If the server's differ, run `rpnkit build` inside the server's own container."
        if sidecar.toolkit == "tensorrt"
        else f"TensorRT-RTX {sidecar.tensorrt_version} built this engine, but Triton uses TensorRT itself, and needs "
        "an engine from its own version. Run `rpnkit build` inside the server's container, or package the ONNX file."
    )
    files = {"model.plan": engine, "model.plan.json": sidecar_path(path).read_bytes()}
    warm_up = {name: shapes.opt[1:] for name, shapes in sidecar.profile.items()}
    return _Served(sidecar.model, "tensorrt_plan", files, tensors, warm_up, max_batch or sidecar.max_batch, [note])


def _config(name: str, served: _Served) -> Any:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    spec, tensors = served.spec, served.tensors
    config = ModelConfig(name=name, platform=served.platform, max_batch_size=served.max_batch)
    for entries, names in ((config.input, spec.input_names), (config.output, spec.output_names)):
        for key in names:
            entry = entries.add(name=key, data_type=_TYPES[tensors[key].dtype], dims=tensors[key].dims or [1])
            if not tensors[key].dims:  # dims may not be empty, so one number an image is [1] reshaped to []
                entry.reshape.SetInParent()
            if key == "labels":
                entry.label_filename = _LABELS
    # Without ragged batching the server joins only requests of one shape, so no photo gets extra padding.
    config.dynamic_batching.SetInParent()
    warm_up = config.model_warmup.add(name="blank", batch_size=1)
    for key, dims in served.warm_up.items():
        data = {"input_data_file": _SIZES} if key == "image_sizes" else {"zero_data": True}
        entry = warm_up.inputs[key]
        entry.CopyFrom(type(entry)(data_type=_TYPES[tensors[key].dtype], dims=dims, **data))
    config.parameters[METADATA_KEY].string_value = json.dumps(spec.to_dict(), separators=(",", ":"))
    return config


def _labels(spec: ModelSpec) -> list[str]:
    """Line i names label i."""
    assert spec.detections
    first = spec.detections.first_label
    names = spec.class_names or [str(first + i) for i in range(spec.detections.num_classes)]
    return ["background"] * first + [" ".join(name.splitlines()) for name in names]
