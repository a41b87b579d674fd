"""What a model is, in words: for `inspect`, and for the HTML report."""

import json

from rpnkit.files import StrPath
from rpnkit.runtime.backends.engine_file import TITLES
from rpnkit.runtime.formats.onnx_file import read_proto, spec_from_metadata
from rpnkit.runtime.formats.sidecar import format_shape, is_engine, read_engine
from rpnkit.spec import DOMAIN, ModelSpec
from rpnkit.spec.model import CheckpointInfo
from rpnkit.spec.record import Record

_KINDS = {
    "postprocessor": "postprocessor (RPN head outputs in, proposals out)",
    "proposer": "proposer (images in, proposals out)",
    "detector": "detector (images in, detections out)",
}
_TARGETS = {"cpu": "a CPU", "cuda": "ONNX Runtime's CUDA provider"}


def facts(spec: ModelSpec) -> dict[str, str]:
    """The metadata, but for the assumed settings."""
    found = {"Kind": _KINDS[spec.kind], "Dialect": spec.proposals.dialect, "Precision": spec.precision}
    if spec.quantization:
        found["INT8"] = spec.quantization.summary()
        found["Kept in float"] = ", ".join(spec.quantization.float_layers) or "none"
    found["Target"] = f"{spec.target}: in a stock runtime it is tuned for {_TARGETS[spec.target]}"
    if spec.end_to_end:
        found["End-to-end"] = "it takes uint8 RGB photos, and returns boxes in their pixels"
    if spec.valid_sizes:
        found["Valid sizes"] = f"padded images {spec.valid_sizes}"
    if spec.checkpoint:
        found["Checkpoint"] = checkpoint_line(spec.checkpoint)
    found["Steps"] = ", ".join(step.name for step in spec.steps)
    if spec.preprocess:
        found["Pre-processing"] = _settings(spec.preprocess)
    for step in spec.steps:
        if step.spec:
            found[step.name.replace("_", " ").capitalize()] = _settings(step.spec)
    if spec.class_names and spec.detections:
        ids = [f" (id {key})" for key in spec.category_ids or ()] or [""] * len(spec.class_names)
        labelled = enumerate(zip(spec.class_names, ids, strict=True), spec.detections.first_label)
        found["Classes"] = ", ".join(f"{label}: {name}{key}" for label, (name, key) in labelled)
    if spec.versions:
        found["Exported with"] = ", ".join(f"{name} {version}" for name, version in spec.versions.items())
    return found


def checkpoint_line(checkpoint: CheckpointInfo) -> str:
    chosen = f" (its set {checkpoint.key})" if checkpoint.key else ""
    return f"{checkpoint.name}{chosen}, SHA-256 {checkpoint.sha256}"


def export_summary(spec: ModelSpec) -> str:
    """What was written, with whatever limits it."""
    form = ", end-to-end" if spec.end_to_end else ""
    article = "An" if spec.proposals.dialect.startswith("mm") else "A"
    kind = f"{spec.proposals.dialect} {spec.kind}"
    sentences = [f"{article} {kind} in {spec.precision}{form}, for the target {spec.target}."]
    if spec.valid_sizes:
        sentences.append(f"It is right only for padded images {spec.valid_sizes}; rpnkit's runtime refuses others.")
    if spec.quantization:
        sentences.append(spec.quantization.summary())
    return " ".join(sentences)


def _settings(record: Record) -> str:
    settings = {key: value for key, value in record.to_dict().items() if key not in ("dialect", "format_version")}
    spelled = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in settings.items()}
    return ", ".join(f"{key}={text}" for key, text in spelled.items() if text != "null")


def assumptions(spec: ModelSpec) -> str:
    """The settings that no checkpoint holds, and how to change them. Empty if there are none."""
    if not spec.assumed:
        return ""
    return "\n".join(
        [
            "Assumed, because the checkpoint does not hold them. The reference uses them too, so a wrong one passes:",
            *(f"  {key}={value}" for key, value in spec.assumed.items()),
            "Change one with --set KEY=VALUE, or give FILE.py:function, the exact route, which assumes nothing.",
        ]
    )


def describe_file(path: StrPath) -> str:
    """An ONNX file or an engine, read with neither ONNX Runtime nor TensorRT."""
    spec, rows = _engine_rows(path) if is_engine(path) else _onnx_rows(path)
    lines = [str(path), *(f"  {name:<17} {text}" for name, text in [*facts(spec).items(), *rows]), assumptions(spec)]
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
        (
            "Input",
            f"{name}: {format_shape(bounds.min)} to {format_shape(bounds.max)}, tuned for {format_shape(bounds.opt)}",
        )
        for name, bounds in sidecar.profile.items()
    ]
    rows.append(("Outputs", ", ".join(sidecar.model.output_names)))
    rows.append(("Engine", f"the {sidecar.lowering} lowering, {sidecar.size:,} bytes, built by {built}"))
    if sidecar.onnx_sha256:
        rows.append(("Built from", f"the ONNX file with SHA-256 {sidecar.onnx_sha256}"))
    return sidecar.model, rows
