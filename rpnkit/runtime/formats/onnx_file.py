"""Opening an ONNX file that nobody has vouched for."""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.spec import METADATA_KEY, ModelSpec, limits

if TYPE_CHECKING:
    import onnx
    import onnx_ir

_LARGEST_MESSAGE = (1 << 31) - 1  # protobuf's limit


def read_onnx(path: StrPath) -> "onnx_ir.Model":
    """The model, for editing."""
    return editable(read_proto(path), path)


def editable(proto: "onnx.ModelProto", path: StrPath) -> "onnx_ir.Model":
    """What `read_proto` gave for `path`, as a model to edit."""
    import onnx_ir

    try:
        return onnx_ir.from_proto(proto)
    except onnx_ir.serde.SerdeError as error:
        raise damaged(path, error) from error


def read_proto(path: StrPath) -> "onnx.ModelProto":
    """The parsed file. One that keeps tensors in other files is refused, since it could name any file on the disk."""
    import onnx
    from google.protobuf.message import DecodeError

    _check_size(path)
    content = Path(path).read_bytes()
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise damaged(path, error) from error
    if not proto.HasField("graph") or not proto.opset_import:
        raise damaged(path, "it has no graph or no opset")
    if _may_name_files(content) and (tensor := _external_tensor(proto)):
        raise InputError(
            f"{path} keeps the tensor {tensor.name[:60]!r} as external data in another file, which rpnkit does not "
            "follow. Save the model as one file, as `rpnkit export` does."
        )
    return proto


def screen(path: StrPath) -> None:
    """Refuse external data as `read_proto` does, but parse the file only if it might have any."""
    _check_size(path)
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        suspect = _may_name_files(content)
    if suspect:
        read_proto(path)


def spec_of(proto: "onnx.ModelProto", path: StrPath) -> ModelSpec:
    """The spec of what `read_proto` gave for `path`."""
    return spec_from_metadata({entry.key: entry.value for entry in proto.metadata_props}, path)


def spec_from_metadata(metadata: Mapping[str, str], path: StrPath) -> ModelSpec:
    """The spec among a file's metadata properties."""
    if METADATA_KEY not in metadata:
        raise InputError(f"{path} has no rpnkit metadata. Use a file that `rpnkit export` wrote.")
    return ModelSpec.from_dict(parse_json(metadata[METADATA_KEY], f"The metadata of {path}"))


def parse_json(text: str | bytes, subject: str) -> Any:
    """The JSON data that travels with a model."""
    if len(text) > limits.MAX_TEXT_BYTES:
        raise InputError(f"{subject} is past the limit of {limits.MAX_TEXT_BYTES:,} bytes.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not valid JSON ({error}). Export or build the model again.") from error


def damaged(path: StrPath, cause: object) -> InputError:
    """The error for a file that does not parse."""
    return InputError(
        f"{path} is truncated, damaged or not an ONNX model ({str(cause)[:300]}). Copy or export it again."
    )


def check_exists(path: StrPath) -> None:
    """Raise unless a model's path is an ordinary file."""
    if not Path(path).is_file():
        raise InputError(f"The model {path} {'is not a file' if Path(path).exists() else 'does not exist'}.")


def _check_size(path: StrPath) -> None:
    check_exists(path)
    size = Path(path).stat().st_size
    if size == 0:
        raise damaged(path, "it has 0 bytes")
    if size > _LARGEST_MESSAGE:
        raise InputError(
            f"{path} has {size:,} bytes, but an ONNX file holds at most 2 GiB. "
            "Check that it is the right file, or export the model with --precision fp16."
        )


def _may_name_files(content: bytes | mmap.mmap) -> bool:
    return content.find(b"location") >= 0  # the key under which an external tensor names its file


def _external_tensor(message: Any) -> Any:
    """The first tensor with external data anywhere in a protobuf message: subgraphs and functions included."""
    if message.DESCRIPTOR.name == "TensorProto":
        return message if message.external_data else None
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                if tensor := _external_tensor(child):
                    return tensor
    return None
