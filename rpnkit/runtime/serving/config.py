"""A served model's config.pbtxt. It is written as text, since Triton's schema comes only with its client."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from google.protobuf import text_encoding

from rpnkit.runtime.serving.tensors import Shapes, Tensor
from rpnkit.spec import METADATA_KEY, ModelSpec
from rpnkit.spec.model import Target

LABELS_FILE = "labels.txt"


class _Type(Enum):
    float32 = "TYPE_FP32"
    float16 = "TYPE_FP16"
    int32 = "TYPE_INT32"
    uint8 = "TYPE_UINT8"


class _Kind(Enum):
    cpu = "KIND_CPU"
    cuda = "KIND_GPU"


@dataclass(frozen=True)
class Served:
    """What a config says of a model."""

    spec: ModelSpec
    platform: str
    target: Target
    tensors: dict[str, Tensor]
    warm_up: Shapes
    max_batch: int


def config_text(name: str, served: Served) -> str:
    spec = served.spec
    warm_up_inputs = [{"key": key, "value": _warm_up_input(key, served)} for key in spec.input_names]
    stored_spec = json.dumps(spec.to_dict(), separators=(",", ":"))
    config = {
        "name": name,
        "platform": served.platform,
        "max_batch_size": served.max_batch,
        "input": [_tensor(key, served.tensors[key]) for key in spec.input_names],
        "output": [_tensor(key, served.tensors[key]) for key in spec.output_names],
        # Left out, the server would put a file that is tuned for a CPU on any GPU that it finds.
        "instance_group": {"kind": _Kind[served.target], "count": 1},
        # Without ragged batching the server joins only requests of one shape, so no photo gets extra padding.
        "dynamic_batching": {},
        "model_warmup": {"name": "blank", "batch_size": 1, "inputs": warm_up_inputs},
        "parameters": {"key": METADATA_KEY, "value": {"string_value": stored_spec}},
    }
    return "".join(f"{line}\n" for line in _lines(config))


def _tensor(name: str, tensor: Tensor) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": name, "data_type": _Type[tensor.dtype], "dims": tensor.dims or (1,)}
    if not tensor.dims:  # dims may not be empty, so one number an image is [1] reshaped to []
        entry["reshape"] = {}
    if name == "labels":
        entry["label_filename"] = LABELS_FILE
    return entry


def _warm_up_input(name: str, served: Served) -> dict[str, Any]:
    data = {"input_data_file": name} if name == "image_sizes" else {"zero_data": True}
    return {"data_type": _Type[served.tensors[name].dtype], "dims": served.warm_up[name], **data}


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    """Protobuf's text format. A dict is a message, a list is a repeated one, and a tuple is repeated numbers."""
    for key, field in message.items():
        for value in field if isinstance(field, list) else [field]:
            if isinstance(value, Mapping):
                yield f"{key} {{"
                yield from (f"  {line}" for line in _lines(value))
                yield "}"
            elif isinstance(value, str):
                yield f'{key}: "{text_encoding.CEscape(value.encode(), as_utf8=False)}"'
            else:
                yield f"{key}: {value.value if isinstance(value, Enum) else json.dumps(value)}"
