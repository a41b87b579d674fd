"""Export Faster and Mask R-CNN to ONNX and TensorRT with the same boxes, and prove it."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that starting the command loads neither NumPy nor PyTorch. __init__.pyi types them.
_HOMES = {
    "ProposalSpec": "spec:ProposalSpec",
    "RpnkitError": "errors:RpnkitError",
    "accelerate": "frameworks:accelerate",
    "bench": "workflows.bench:bench",
    "deploy": "workflows.deploy:deploy",
    "eval": "workflows.eval:evaluate",
    "verify": "workflows.verify:verify",
}
_PACKAGES = ("export", "frameworks", "kernels", "plugins", "reference", "runtime", "spec")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        module, _, attribute = _HOMES[name].partition(":")
        return getattr(import_module(f"{__name__}.{module}"), attribute)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
