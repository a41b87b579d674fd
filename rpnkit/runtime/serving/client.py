"""What a server's client needs to know of a model, which it reads from the server."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from rpnkit.errors import InputError
from rpnkit.runtime.formats import onnx_file
from rpnkit.runtime.served import ServedSpec
from rpnkit.spec import METADATA_KEY, ModelSpec


def spec_from_config(config: Mapping[str, Any] | Message | str | bytes) -> ModelSpec:
    """The spec of a served model. With it, `preprocess` forms no batch larger than the server takes.

    Args:
        config: the reply of `get_model_config`, or the `config` in it: as a protobuf, as JSON data or as JSON text.
    """
    fields = _fields(config)
    subject = f"The config of {fields['name']!r}" if "name" in fields else "The config"
    parameters = fields.get("parameters")
    entry = parameters.get(METADATA_KEY) if isinstance(parameters, Mapping) else None
    text = _field(entry, "string_value", "stringValue") if isinstance(entry, Mapping) else None
    if not isinstance(text, str):
        raise InputError(f"{subject} holds no spec. Write it with `rpnkit package`.")
    spec = onnx_file.spec_from_metadata({METADATA_KEY: text}, subject)
    max_batch = _field(fields, "max_batch_size", "maxBatchSize")
    # At 0 the server forms no batches, and hands a request of any size to the model as it is.
    return ServedSpec.from_dict(spec.to_dict() | {"max_batch": max_batch}) if max_batch else spec


def _fields(config: object) -> Mapping[str, Any]:
    fields = config
    if isinstance(config, Message):
        fields = json_format.MessageToDict(config)
    elif isinstance(config, str | bytes):
        fields = onnx_file.parse_json(config, "The server's reply")
    if isinstance(fields, Mapping):
        fields = fields.get("config", fields)
    if not isinstance(fields, Mapping) or not fields.keys() & {"input", "parameters", "max_batch_size", "maxBatchSize"}:
        raise InputError(
            f"This {type(config).__name__} is not a served model's config. "
            "Pass what the client's get_model_config(NAME) returns."
        )
    return fields


def _field(fields: Mapping[str, Any], name: str, json_name: str) -> Any:
    """Protobuf's JSON has two spellings for each field."""
    return fields.get(name, fields.get(json_name))
