"""What an INT8 export kept of its float32 model. This travels in the model's metadata."""

from typing import Annotated, ClassVar

from pydantic import Field

from rpnkit.spec.record import Fraction, Integer, Record

DEFAULT_MIN_AGREEMENT = 0.95

_Count = Annotated[Integer, Field(ge=0)]


class AgreementRule(Record):
    """When an object of the float32 model counts as kept: INT8 has one of its class, this close to it."""

    min_score: Fraction = 0.5  # only objects that score over this are counted
    min_iou: Fraction = 0.5
    max_score_change: Fraction = 0.15


class QuantizationSpec(Record):
    """Agreement is the share of the float32 model's confident objects that the INT8 model keeps."""

    title: ClassVar[str] = "quantization record"

    min_agreement: Fraction  # what was asked for
    rule: AgreementRule = AgreementRule()
    photos: _Count  # that calibrated the model
    objects: _Count  # the float32 model's confident ones on those photos
    kept: _Count
    int8_layers: _Count
    float_layers: tuple[str, ...] = ()  # the most harmful first
    int8_share: Fraction  # of the layers' multiplications

    @property
    def agreement(self) -> float | None:
        """What was reached on the calibration photos, or None if they held no confident object."""
        return self.kept / self.objects if self.objects else None

    def summary(self) -> str:
        """One line on what was kept, and what that cost."""
        layers = (
            f"{self.int8_layers} of {self.int8_layers + len(self.float_layers)} layers are in INT8, "
            f"with {self.int8_share:.0%} of the arithmetic"
        )
        if self.agreement is None:
            return f"Lossy: {layers}. The loss is unknown: the calibration photos held no confident object."
        return (
            f"Lossy: {layers}. It keeps {self.kept} of float32's {self.objects} confident objects on "
            f"{self.photos} calibration photos ({self.agreement:.1%}; {self.min_agreement:.1%} was asked for)."
        )
