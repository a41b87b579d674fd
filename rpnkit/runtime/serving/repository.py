"""A model repository for Triton Inference Server."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from rpnkit.errors import InputError, unknown_name
from rpnkit.files import StrPath, check_outputs, write_files
from rpnkit.runtime.formats import onnx_file
from rpnkit.runtime.formats.bodies import retargeted
from rpnkit.runtime.formats.sidecar import Sidecar, is_engine, read_engine, sidecar_path
from rpnkit.runtime.serving.config import LABELS_FILE, Served, config_text
from rpnkit.runtime.serving.tensors import engine_tensors, full_size, onnx_tensors, usual_shapes
from rpnkit.spec import ModelSpec, limits
from rpnkit.spec.model import Target

DEFAULT_MAX_BATCH = 8  # for an ONNX file, which takes any
_CONFIG_FILE = "config.pbtxt"

Files = dict[str, bytes]  # by their paths in the model's folder


@dataclass(frozen=True)
class Package:
    folder: Path
    max_batch: int
    target: Target
    notes: list[str]  # what the server must be for this model to load


def write_repository(
    model: StrPath,
    repository: StrPath,
    *,
    name: str | None = None,
    max_batch: int | None = None,
    target: Target | None = None,
) -> Package:
    """Add an ONNX file or an engine to `repository`, as version 1 of the model `name`: by default its file's stem.

    It replaces only what it wrote for the same file before. `target` is by default the file's own.
    """
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", Path(model).stem).lstrip(".") if name is None else name
    if not re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"The model name {name!r} cannot be a folder and part of a URL. Pass --name, as in detector.")
    if max_batch is not None and not 1 <= max_batch <= limits.MAX_BATCH:
        raise InputError(f"--max-batch is {max_batch}, but must be 1 to {limits.MAX_BATCH}.")
    if target not in (None, *get_args(Target)):
        raise InputError(unknown_name("target", str(target), get_args(Target)))

    served, files, notes = (_engine if is_engine(model) else _onnx)(model, max_batch, target)
    if "image_sizes" in served.warm_up:
        files["warmup/image_sizes"] = np.array(full_size(served.spec, served.warm_up), "<i4").tobytes()
    if served.spec.detections:
        files[LABELS_FILE] = "".join(f"{label}\n" for label in _labels(served.spec)).encode()
    files[_CONFIG_FILE] = config_text(name, served).encode()

    folder, source = Path(repository, name), hashlib.sha256(Path(model).read_bytes()).digest()
    check_outputs((folder / file for file in files), [model, sidecar_path(model)])
    _check_nothing_is_lost(folder, model, source, files)
    files[_CONFIG_FILE] = _stamp(source, files) + files[_CONFIG_FILE]
    write_files({folder / file: content for file, content in reversed(files.items())})  # the config lands last
    return Package(folder, served.max_batch, served.target, notes)


def _stamp(source: bytes, files: Mapping[str, bytes]) -> bytes:
    """The config's first line, which ties everything else in the folder to the file that it was written for."""
    digest = hashlib.sha256(source)
    for file, content in sorted(files.items()):
        digest.update(file.encode() + hashlib.sha256(content).digest())
    return f"# Written by rpnkit package: {digest.hexdigest()}\n".encode()


def _check_nothing_is_lost(folder: Path, model: StrPath, source: bytes, files: Files) -> None:
    """Raise unless the folder holds only what was written for this model before, unchanged."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    # Triton reads only the config, what that names, and the numbered folders. A reader's notes may stay.
    paths = {file: path for file, path in paths.items() if file in (*files, LABELS_FILE) or re.match(r"\d+/", file)}
    if paths.keys() <= files.keys():
        present = {file: path.read_bytes() for file, path in paths.items()}
        if _CONFIG_FILE in present:
            stamp, _, present[_CONFIG_FILE] = present[_CONFIG_FILE].partition(b"\n")
            if stamp + b"\n" == _stamp(source, present):
                return
        elif present.items() <= files.items():  # nothing, or what an interrupted run left
            return
    raise InputError(
        f"{folder} already holds another model than {model}, or files that were changed since it was packaged. "
        "Pass another --name to serve both, or delete that folder to replace it."
    )


def _onnx(path: StrPath, max_batch: int | None, target: Target | None) -> tuple[Served, Files, list[str]]:
    proto = onnx_file.read_proto(path)
    spec = onnx_file.spec_of(proto, path)
    tensors = onnx_tensors(spec, proto.graph, str(path))
    target = target or spec.target
    content = Path(path).read_bytes() if target == spec.target else retargeted(proto, target, path).SerializeToString()
    spec = spec.replace(target=target)
    served = Served(spec, "onnxruntime_onnx", target, tensors, usual_shapes(spec), max_batch or DEFAULT_MAX_BATCH)
    return served, {"1/model.onnx": content}, []


def _engine(path: StrPath, max_batch: int | None, target: Target | None) -> tuple[Served, Files, list[str]]:
    engine, sidecar = read_engine(path)
    if target == "cpu":
        raise InputError(f"The engine {path} runs only on a GPU. For --target cpu, package its ONNX file.")
    least, max_batch = max(shapes.min[0] for shapes in sidecar.profile.values()), max_batch or sidecar.max_batch
    if least > 1 or max_batch > sidecar.max_batch:
        raise InputError(
            f"{path} takes batches of {least} to {sidecar.max_batch}, but the server would form them of 1 to "
            f"{max_batch}. Rebuild it with --max-batch {max_batch}."
        )
    warm_up = {name: shapes.opt[1:] for name, shapes in sidecar.profile.items()}
    tensors = engine_tensors(sidecar, str(sidecar_path(path)))
    files = {"1/model.plan": engine, "1/model.plan.json": sidecar_path(path).read_bytes()}
    return Served(sidecar.model, "tensorrt_plan", "cuda", tensors, warm_up, max_batch), files, [_engine_note(sidecar)]


def _engine_note(sidecar: Sidecar) -> str:
    if sidecar.toolkit == "tensorrt":
        return (
            f"An engine loads only in the TensorRT version that built it, here {sidecar.tensorrt_version}, and on the "
            f"same kind of GPU ({sidecar.gpu}). If the server's differ, run `rpnkit build` inside its own container."
        )
    return (
        f"TensorRT-RTX {sidecar.tensorrt_version} built this engine, but Triton uses TensorRT itself, and needs "
        "an engine from its own version. Run `rpnkit build` inside the server's container, or package the ONNX file."
    )


def _labels(spec: ModelSpec) -> list[str]:
    """Line i names label i."""
    assert spec.detections
    first = spec.detections.first_label
    names = spec.class_names or [str(first + i) for i in range(spec.detections.num_classes)]
    return ["background"] * first + [" ".join(name.splitlines()) for name in names]
