"""The irregular stages as Triton kernels. Each launch is described once, for PyTorch and for the TensorRT plugins.

Only the three calls below import PyTorch.
"""

from rpnkit.errors import require

require("triton", "tensorrt", "Compiling the GPU kernels")

from rpnkit.kernels.eager import multi_level_roi_align, propose, select_detections  # noqa: E402

__all__ = ["multi_level_roi_align", "propose", "select_detections"]
