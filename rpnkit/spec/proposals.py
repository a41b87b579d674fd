"""The proposal stage's settings, and what they come to once the dialect's rules are applied."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Discriminator, Field, Tag, model_validator

from rpnkit.files import StrPath
from rpnkit.spec import anchors, limits
from rpnkit.spec.coding import BoxCoding, as_float32
from rpnkit.spec.dialects import DIALECTS, Dialect, DialectName
from rpnkit.spec.record import FormatVersion, Fraction, Integer, Number, Positive, Record

Stride = Annotated[Integer, Field(ge=1, le=limits.MAX_STRIDE)]
_Count = Annotated[Integer, Field(le=limits.MAX_K)]
_PerCell = Annotated[tuple[Positive, ...], Field(min_length=1, max_length=limits.MAX_ANCHORS_PER_CELL)]
_LEVELS = Field(min_length=1, max_length=limits.MAX_LEVELS)
_Ratios = Annotated[
    Annotated[_PerCell, Tag("(shared)")] | Annotated[tuple[_PerCell, ...], _LEVELS, Tag("(by level)")],
    Discriminator(lambda ratios: "(by level)" if _is_nested(ratios) else "(shared)"),
]
_RARE_KEYS = ("box_means", "anchor_offset", "score_thresh", "nms_inclusive")


def _is_nested(values: Any) -> bool:
    return isinstance(values, list | tuple) and any(isinstance(value, list | tuple) for value in values)


class ProposalSpec(Record):
    """Everything that decides which proposals come out. docs/specs.md describes each key."""

    format_version: FormatVersion = 1
    dialect: DialectName
    strides: Annotated[tuple[Stride, ...], _LEVELS]
    anchor_sizes: Annotated[tuple[_PerCell, ...], _LEVELS]
    aspect_ratios: _Ratios
    pre_nms_top_n: _Count
    post_nms_top_n: _Count
    fpn_post_nms_top_n: Annotated[_Count, Field(ge=1)]
    nms_thresh: Annotated[Number, Field(le=1)]
    min_size: Number
    box_weights: tuple[Positive, Positive, Positive, Positive] = (1.0, 1.0, 1.0, 1.0)
    box_means: tuple[Number, Number, Number, Number] = (0.0, 0.0, 0.0, 0.0)
    anchor_offset: Fraction = 0.0
    score_thresh: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    nms_inclusive: bool = False

    @model_validator(mode="after")
    def _check(self) -> "ProposalSpec":
        rules, levels = self.rules, self.levels
        for key, rows in (("anchor_sizes", self.anchor_sizes), ("aspect_ratios", self.ratios_per_level)):
            if len(rows) != levels:
                raise ValueError(f"{key} has {len(rows)} levels, but strides has {levels}. Give one list a level.")
        if max(self.anchors_per_cell) > limits.MAX_ANCHORS_PER_CELL:
            raise ValueError(
                f"anchor_sizes and aspect_ratios give {max(self.anchors_per_cell)} anchors a cell. "
                f"The limit is {limits.MAX_ANCHORS_PER_CELL}."
            )
        lower_bounds = (
            ("pre_nms_top_n", 1, rules.top_k_optional),
            ("post_nms_top_n", 1, rules.separate_caps),
            ("nms_thresh", 0, rules.nms != "always"),
            ("min_size", 0, rules.size_test == ">"),
        )
        for key, least, may_be_off in lower_bounds:
            if getattr(self, key) < least and not may_be_off:
                raise ValueError(f"{key} is {getattr(self, key)}, but {self.dialect} needs at least {least}.")
        if rules.size_test is None and self.min_size > 0:
            raise ValueError(f"min_size is {self.min_size}, but {self.dialect} has no size test. Set it to 0.")
        return self

    @classmethod
    def from_file(cls, path: StrPath, overrides: Mapping[str, Any] | None = None) -> "ProposalSpec":
        """Read a spec file, or a framework's config file. `overrides` holds spec keys or the config's own."""
        from rpnkit.spec.configs import read_spec

        return read_spec(cls, path, overrides or {})

    def to_dict(self) -> dict[str, Any]:
        """JSON data that `from_dict` reads back. Keys that few models set are left out at their defaults."""
        fields = type(self).model_fields
        return self.model_dump(
            mode="json", exclude={key for key in _RARE_KEYS if getattr(self, key) == fields[key].default}
        )

    @property
    def rules(self) -> Dialect:
        return DIALECTS[self.dialect]

    @property
    def levels(self) -> int:
        return len(self.strides)

    @property
    def ratios_per_level(self) -> tuple[tuple[float, ...], ...]:
        ratios: Any = self.aspect_ratios
        return ratios if _is_nested(ratios) else (ratios,) * self.levels

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        return tuple(len(s) * len(r) for s, r in zip(self.anchor_sizes, self.ratios_per_level, strict=True))

    def cell_anchors(self, level: int) -> NDArray[np.float32]:
        """[A, 4]: the anchors of that level's cell (0, 0)."""
        sizes, ratios = self.anchor_sizes[level], self.ratios_per_level[level]
        return anchors.cell_anchors(self.rules, self.strides[level], sizes, ratios, self.anchor_offset)

    @property
    def top_k(self) -> int | None:
        """How many candidates a level sends into NMS; None is all of its anchors."""
        return None if self.rules.top_k == "never" or self.pre_nms_top_n <= 0 else self.pre_nms_top_n

    @property
    def coding(self) -> BoxCoding:
        strict = self.rules.size_test == ">"
        tested = self.rules.size_test is not None and self.min_size >= 0
        min_side = as_float32(self.min_size, steps=int(strict)) if tested else None
        return BoxCoding(self.rules, self.box_weights, self.box_means, min_side)

    @property
    def min_logit(self) -> float:
        """A candidate needs a logit of at least this finite float32, which NaN and -Inf never have."""
        if self.score_thresh == 0:
            return float(np.finfo(np.float32).min)
        return as_float32(math.log(self.score_thresh / (1 - self.score_thresh)))

    @property
    def iou_threshold(self) -> float | None:
        """A kept box suppresses those whose IoU with it is strictly above this float32; None is no NMS."""
        if self.rules.nms == "never" or (self.rules.nms == "if_positive" and self.nms_thresh <= 0):
            return None
        return as_float32(self.nms_thresh, steps=-1 if self.nms_inclusive and self.nms_thresh > 0 else 0)

    @property
    def level_cap(self) -> int:
        """The most boxes that one level can put in the output. The cap belongs to NMS, and goes with it."""
        capped = self.iou_threshold is not None and self.post_nms_top_n > 0
        return min(self.post_nms_top_n, self.output_size) if capped else self.output_size

    @property
    def output_size(self) -> int:
        """K, the number of rows an image has in the outputs."""
        return self.fpn_post_nms_top_n
