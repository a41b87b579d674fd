"""What an exported model is: its stages, its names and its recipe. This travels as JSON in the ONNX metadata."""

from typing import ClassVar, Literal

from pydantic import Field, model_validator

from rpnkit.spec.detector import DetectionSpec, PreprocessSpec, RoiAlignSpec
from rpnkit.spec.proposals import ProposalSpec
from rpnkit.spec.record import FormatVersion, Record

METADATA_KEY = "rpnkit"
DOMAIN = "rpnkit"  # of the model-local functions


class ModelSpec(Record):
    """A "postprocessor" takes head outputs, a "proposer" takes images, and a "detector" has a second stage too."""

    title: ClassVar[str] = "model metadata"

    format_version: FormatVersion = 1
    kind: Literal["postprocessor", "proposer", "detector"]
    proposals: ProposalSpec
    preprocess: PreprocessSpec | None = None  # a user's own network may come without one
    box_pooling: RoiAlignSpec | None = None
    detections: DetectionSpec | None = None
    mask_pooling: RoiAlignSpec | None = None
    precision: Literal["fp32", "fp16"] = "fp32"
    class_names: tuple[str, ...] | None = None  # of the real classes: label `detections.first_label + i` is entry i
    category_ids: tuple[int, ...] | None = None  # likewise
    assumed: dict[str, str] = Field(default_factory=dict)  # settings that the checkpoint does not hold
    versions: dict[str, str] = Field(default_factory=dict)  # of the packages that exported it

    @model_validator(mode="after")
    def _check(self) -> "ModelSpec":
        if (self.kind == "detector") != (self.detections is not None and self.box_pooling is not None):
            raise ValueError("a detector, and only a detector, has box_pooling and detections.")
        classes = self.detections.num_classes if self.detections else 0
        for key, values in (("class names", self.class_names), ("category ids", self.category_ids)):
            if values is not None and len(values) != classes:
                raise ValueError(f"there are {len(values)} {key}, but the model has {classes} classes.")
        return self

    def without_second_stage(self) -> "ModelSpec":
        dropped = ("box_pooling", "detections", "mask_pooling", "class_names", "category_ids")
        return self.replace(kind="proposer", **dict.fromkeys(dropped))

    @property
    def input_names(self) -> list[str]:
        if self.kind == "postprocessor":
            return [*head_names(self.proposals.levels), "image_sizes"]
        return ["images", "image_sizes"]

    @property
    def output_names(self) -> list[str]:
        if self.kind != "detector":
            return ["boxes", "scores", "counts"]
        return ["boxes", "scores", "labels", "counts", *(["masks"] if self.mask_pooling else [])]


def head_names(levels: int) -> list[str]:
    """The names of an RPN head's outputs: every level's objectness, then every level's deltas."""
    return [f"{kind}_{level}" for kind in ("objectness", "deltas") for level in range(levels)]
