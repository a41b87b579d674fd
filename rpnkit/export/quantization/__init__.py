"""Running a traced model's networks in INT8, as far as its detections allow. The stages stay in float32."""

from rpnkit.export.quantization.photos import Calibration, calibration_photos
from rpnkit.export.quantization.search import quantize_networks

__all__ = ["Calibration", "calibration_photos", "quantize_networks"]
