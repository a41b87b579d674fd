"""The adapter for torchvision's Faster and Mask R-CNN."""

from rpnkit.frameworks.torchvision.accelerated import accelerate
from rpnkit.frameworks.torchvision.sources import as_source, stock_source

__all__ = ["accelerate", "as_source", "stock_source"]
