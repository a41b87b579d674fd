"""What a model is, in words: for `inspect`, and for the HTML report."""

import json
from typing import Any

from rpnkit.files import StrPath
from rpnkit.plugins.profiles import spell
from rpnkit.runtime.backends.engine_file import TITLES
from rpnkit.runtime.formats.onnx_file import read_proto, spec_from_metadata
from rpnkit.runtime.formats.sidecar import is_engine, read_engine
from rpnkit.spec import DOMAIN, ModelSpec

_KINDS = {
    "postprocessor": "postprocessor (RPN head outputs in, proposals out)",
    "proposer": "proposer (images in, proposals out)",
    "detector": "detector (images in, detections out)",
}
_STAGES = {
    "preprocess": "Pre-processing",
    "proposals": "Proposals",
    "box_pooling": "Box pooling",
    "detections": "Detections",
    "mask_pooling": "Mask pooling",
}


def facts(spec: ModelSpec) -> dict[str, str]:
    """The metadata, but for the assumed settings."""
    found = {"Kind": _KINDS[spec.kind], "Dialect": spec.proposals.dialect, "Precision": spec.precision}
    for key, title in _STAGES.items():
        if stage := getattr(spec, key):
            found[title] = _settings(
                {k: v for k, v in stage.to_dict().items() if k not in ("dialect", "format_version")}
            )
    if spec.class_names and spec.detections:
        ids = [f" (id {key})" for key in spec.category_ids or ()] or [""] * len(spec.class_names)
        labelled = enumerate(zip(spec.class_names, ids, strict=True), spec.detections.first_label)
        found["Classes"] = ", ".join(f"{label}: {name}{key}" for label, (name, key) in labelled)
    if spec.versions:
        found["Exported with"] = ", ".join(f"{name} {version}" for name, version in spec.versions.items())
    return found


def _settings(settings: dict[str, Any]) -> str:
    spelled = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in settings.items()}
    return ", ".join(f"{key}={text}" for key, text in spelled.items() if text != "null")


def assumptions(spec: ModelSpec) -> str:
    """The settings that no checkpoint holds, and how to change them. Empty if there are none."""
    if not spec.assumed:
        return ""
    return "\n".join(
        [
            "Assumed, because a checkpoint does not hold them. A wrong one loads, and verifies, without complaint:",
            *(f"  {key}={value}" for key, value in spec.assumed.items()),
            "Change one with --set KEY=VALUE, or give FILE.py:function, the exact route, which assumes nothing.",
        ]
    )


def describe_file(path: StrPath) -> str:
    """An ONNX file or an engine, read with neither ONNX Runtime nor TensorRT."""
    spec, rows = _engine_rows(path) if is_engine(path) else _onnx_rows(path)
    lines = [str(path), *(f"  {name:<16}{text}" for name, text in [*facts(spec).items(), *rows]), assumptions(spec)]
    # The metadata is not to be trusted with a terminal's control codes.
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in "\n".join(lines).rstrip())


def _onnx_rows(path: StrPath) -> tuple[ModelSpec, list[tuple[str, str]]]:
    import onnx

    from rpnkit.plugins.lowerings import LOWERINGS, refusal

    proto = read_proto(path)
    spec, graph = spec_from_metadata({entry.key: entry.value for entry in proto.metadata_props}, path), proto.graph
    types = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()} | {1: "float32"}
    rows = []
    for title, values in (("Input", graph.input), ("Output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            sides = ", ".join(str(side.dim_param or side.dim_value or "?") for side in tensor.shape.dim)
            rows.append((title, f"{value.name}: {types.get(tensor.elem_type)} [{sides}]"))
    stages = dict.fromkeys(node.op_type.partition("_")[0] for node in graph.node if node.domain == DOMAIN)
    lowerings = ", ".join(lowering for lowering in LOWERINGS if not refusal(spec, lowering))
    opset = next((entry.version for entry in proto.opset_import if not entry.domain), None)
    rows.append(("Graph", f"opset {opset}, {len(graph.node):,} nodes, {proto.ByteSize():,} bytes"))
    rows.append(("Functions", ", ".join(stages) or "none: exported with --inline"))
    rows.append(("Lowerings", lowerings if stages else "none"))
    return spec, rows


def _engine_rows(path: StrPath) -> tuple[ModelSpec, list[tuple[str, str]]]:
    _, sidecar = read_engine(path)
    built = f"{TITLES[sidecar.toolkit]} {sidecar.tensorrt_version}, for {sidecar.gpu or 'RTX GPUs'}"
    rows = [
        ("Input", f"{name}: {spell(bounds.min)} to {spell(bounds.max)}, tuned for {spell(bounds.opt)}")
        for name, bounds in sidecar.profile.items()
    ]
    rows.append(("Outputs", ", ".join(sidecar.model.output_names)))
    rows.append(("Engine", f"the {sidecar.lowering} lowering, {sidecar.size:,} bytes, built by {built}"))
    return sidecar.model, rows
