"""Running an exported model or an engine, with no PyTorch: photos or tensors in, detections out."""

from rpnkit.runtime.detections import Detections
from rpnkit.runtime.model import Model, load, read_spec
from rpnkit.runtime.postprocessing import postprocess
from rpnkit.runtime.preprocessing import Batch, preprocess

__all__ = ["Batch", "Detections", "Model", "load", "postprocess", "preprocess", "read_spec"]
