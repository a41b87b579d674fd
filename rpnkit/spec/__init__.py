"""Frozen, validated descriptions of each stage. Every backend computes exactly what these say."""

from rpnkit.spec.coding import BoxCoding
from rpnkit.spec.detector import DetectionSpec, RefineSpec, RoiAlignSpec, ScoreSpec
from rpnkit.spec.dialects import DIALECTS, Dialect
from rpnkit.spec.model import DOMAIN, METADATA_KEY, ModelSpec, head_names
from rpnkit.spec.preprocess import PreprocessSpec
from rpnkit.spec.proposals import ProposalSpec
from rpnkit.spec.quantization import QuantizationSpec
from rpnkit.spec.shapes import check_head_shapes, check_padding
from rpnkit.spec.steps import Backend, Step, standard_steps

__all__ = [
    "DIALECTS",
    "DOMAIN",
    "METADATA_KEY",
    "Backend",
    "BoxCoding",
    "DetectionSpec",
    "Dialect",
    "ModelSpec",
    "PreprocessSpec",
    "ProposalSpec",
    "QuantizationSpec",
    "RefineSpec",
    "RoiAlignSpec",
    "ScoreSpec",
    "Step",
    "check_head_shapes",
    "check_padding",
    "head_names",
    "standard_steps",
]
