"""What an exported model is: its steps, class names and pre-processing. It is stored as JSON in the ONNX metadata."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from rpnkit.errors import InputError
from rpnkit.spec.detector import DetectionSpec, RoiAlignSpec
from rpnkit.spec.preprocess import PreprocessSpec
from rpnkit.spec.proposals import ProposalSpec
from rpnkit.spec.quantization import QuantizationSpec
from rpnkit.spec.record import Record, versions_up_to
from rpnkit.spec.sizes import ValidSizes
from rpnkit.spec.steps import EXTRA_OUTPUTS, SPEC_TYPES, Operation, Step, standard_steps

METADATA_KEY = "rpnkit"
DOMAIN = "rpnkit"  # of the model-local functions

Kind = Literal["postprocessor", "proposer", "detector"]
Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["cpu", "cuda"]

_FORMAT_VERSION = 2
_STANDARD_SPECS: dict[str, Operation] = {
    "proposals": "propose",
    "box_pooling": "roi_align",
    "detections": "select_detections",
    "mask_pooling": "roi_align",
}
_INPUTS = ("images", "image_sizes", "objectness", "deltas")
_ROW_OUTPUTS = ("boxes", "scores", "labels", "counts")


class CheckpointInfo(Record):
    """The file that the weights came from."""

    name: str  # without its folder
    sha256: str
    key: str | None = None  # of the set of weights that was taken, where the file has several


class ModelSpec(Record):
    """Stored, each step's settings stand at the top level under the step's name, beside the list of `steps`."""

    title: ClassVar[str] = "model metadata"

    format_version: Annotated[int, versions_up_to(_FORMAT_VERSION)] = _FORMAT_VERSION
    steps: Annotated[tuple[Step, ...], Field(max_length=256)]
    preprocess: PreprocessSpec | None = None  # a user's own network may come without one
    precision: Precision = "fp32"
    quantization: QuantizationSpec | None = None  # of an int8 model
    target: Target = "cpu"  # whose bodies the file calls
    end_to_end: bool = False  # the file takes photos, and returns boxes in their pixels
    valid_sizes: ValidSizes | None = None  # None is every size
    class_names: tuple[str, ...] | None = None  # of the real classes: label `detections.first_label + i` is entry i
    category_ids: tuple[int, ...] | None = None  # likewise
    checkpoint: CheckpointInfo | None = None
    assumed: dict[str, str] = Field(default_factory=dict)  # settings that the checkpoint does not hold
    versions: dict[str, str] = Field(default_factory=dict)  # of the packages that exported it

    @model_validator(mode="before")
    @classmethod
    def _read_stored_form(cls, stored: Any) -> Any:
        if not isinstance(stored, Mapping) or stored.get("format_version", 1) not in (1, _FORMAT_VERSION):
            return stored  # the fields' own checks name the fault
        fields = dict(stored, format_version=_FORMAT_VERSION)
        if "steps" not in fields:
            return _from_format_1(fields)
        if isinstance(fields["steps"], list | tuple):
            fields["steps"] = [_with_settings(step, fields) for step in fields["steps"]]
        fields.pop("kind", None)  # it follows from the steps, and is stored only for the file's readers
        return {key: value for key, value in fields.items() if not (key in _STANDARD_SPECS and value is None)}

    @model_serializer(mode="wrap")
    def _write_stored_form(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        settings: dict[str, Any] = dict.fromkeys(_STANDARD_SPECS)
        for step in fields["steps"]:
            if spec := step.pop("spec", None):
                settings[step["name"]] = spec
        return {"format_version": self.format_version, "kind": self.kind, **settings, **fields}

    @model_validator(mode="after")
    def _check(self) -> "ModelSpec":
        _check_wiring(self.steps)
        if (self.precision == "int8") != (self.quantization is not None):
            raise ValueError("an int8 model, and only an int8 model, has quantization.")
        classes = self.detections.num_classes if self.detections else 0
        for key, values in (("class names", self.class_names), ("category ids", self.category_ids)):
            if values is not None and len(values) != classes:
                raise ValueError(f"there are {len(values)} {key}, but the model has {classes} classes.")
        return self

    @classmethod
    def of_postprocessor(cls, proposals: ProposalSpec) -> "ModelSpec":
        return cls(steps=standard_steps(proposals, takes_images=False))

    def without_second_stage(self) -> "ModelSpec":
        """The proposer that this model starts with."""
        first_stage = {"steps": standard_steps(self.proposals), "class_names": None, "category_ids": None}
        return self if self.kind != "detector" else self.model_copy(update=first_stage)

    @property
    def kind(self) -> Kind:
        """A "postprocessor" takes head outputs, a "proposer" takes images, and a "detector" has a second stage too."""
        if self.steps_of("select_detections"):
            return "detector"
        return "proposer" if self.steps_of("network") else "postprocessor"

    def steps_of(self, operation: Operation) -> list[Step]:
        return [step for step in self.steps if step.operation == operation]

    @property
    def proposals(self) -> ProposalSpec:
        return self.steps_of("propose")[0].spec

    @property
    def detections(self) -> DetectionSpec | None:
        return next((step.spec for step in self.steps_of("select_detections")), None)

    @property
    def box_pooling(self) -> RoiAlignSpec | None:
        return next((step.spec for step in self.steps if step.name == "box_pooling"), None)

    @property
    def mask_pooling(self) -> RoiAlignSpec | None:
        return next((step.spec for step in self.steps if step.name == "mask_pooling"), None)

    @property
    def input_names(self) -> list[str]:
        if self.end_to_end:
            return ["photos"]
        if self.kind == "postprocessor":
            return [*head_names(self.proposals.levels), "image_sizes"]
        return ["images", "image_sizes"]

    @property
    def output_names(self) -> list[str]:
        written = {name for step in self.steps for name in step.outputs}
        return [*(name for name in _ROW_OUTPUTS if name in written), *self.extra_outputs]

    def graph_name(self, tensor: str) -> str:
        """What the ONNX graph calls a step's tensor. An end-to-end file's outputs come after the steps' own."""
        return f"inner_{tensor}" if self.end_to_end and tensor in self.output_names else tensor

    @property
    def extra_outputs(self) -> list[str]:
        """The outputs that hold a map inside each box, such as `masks`."""
        return [name for step in self.steps for name in step.outputs if name in EXTRA_OUTPUTS]


def head_names(levels: int) -> list[str]:
    """The names of an RPN head's outputs: every level's objectness, then every level's deltas."""
    return [f"{kind}_{level}" for kind in ("objectness", "deltas") for level in range(levels)]


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no steps. It knows one pipeline, and its `kind` and specs say how much of that a model has."""
    kind = fields.pop("kind", None)
    specs: dict[str, Any] = {
        name: _settings(name, operation, fields.pop(name, None)) for name, operation in _STANDARD_SPECS.items()
    }
    if kind not in ("postprocessor", "proposer", "detector") or specs["proposals"] is None:
        raise ValueError("it needs either steps, or proposals and a kind of postprocessor, proposer or detector.")
    second_stage = {name for name, spec in specs.items() if spec and name != "proposals"}
    if not ({"box_pooling", "detections"} <= second_stage if kind == "detector" else not second_stage):
        raise ValueError("a detector, and only a detector, has box_pooling and detections.")
    return fields | {"steps": standard_steps(**specs, takes_images=kind != "postprocessor")}


def _with_settings(step: Any, fields: dict[str, Any]) -> Any:
    """A stored step with its settings, which are taken out of `fields`."""
    if not isinstance(step, Mapping):
        return step
    name, operation = str(step.get("name")), str(step.get("operation"))
    if operation not in SPEC_TYPES:
        return step
    return {**step, "spec": _settings(name, operation, fields.pop(name, None))}


def _settings(name: str, operation: str, stored: Any) -> Record | None:
    try:
        return None if stored is None else SPEC_TYPES[operation].from_dict(stored)
    except InputError as error:
        raise ValueError(f"in {name:.64}: {error}") from error


def _check_wiring(steps: tuple[Step, ...]) -> None:
    if len({step.name for step in steps}) != len(steps):
        raise ValueError("two steps have the same name.")
    # A step's settings are stored under its name, where they would collide with a key of the model's own.
    if taken := [step.name for step in steps if step.spec and step.name in (*ModelSpec.model_fields, "kind")]:
        raise ValueError(f"a step is called {taken[0]}, which is a key of the metadata. Give it another name.")
    if sum(step.operation == "propose" for step in steps) != 1:
        raise ValueError("exactly one step must be `propose`.")
    written: set[str] = set()
    for step in steps:
        if unknown := [name for name in step.inputs if name not in written and name not in _INPUTS]:
            raise ValueError(f"the step {step.name} reads {unknown[0]}, which no earlier step writes.")
        if repeated := written.intersection(step.outputs):
            raise ValueError(f"the step {step.name} writes {repeated.pop()}, which an earlier step wrote.")
        written.update(step.outputs)
    probabilities = {step.outputs[0] for step in steps if step.operation == "class_scores"}
    for step in steps:
        is_given_probabilities = bool(probabilities.intersection(step.inputs))
        if step.operation == "select_detections" and step.spec.takes_probabilities != is_given_probabilities:
            raise ValueError(f"{step.name}.takes_probabilities must say whether a `class_scores` step feeds it.")
    if not {"boxes", "scores", "counts"} <= written:
        raise ValueError("the steps must write boxes, scores and counts.")
