"""The adapter for torchvision's Faster, Mask and Keypoint R-CNN."""

from rpnkit.frameworks.torchvision.accelerated import accelerate
from rpnkit.frameworks.torchvision.published import published_file
from rpnkit.frameworks.torchvision.sources import as_source, stock_source
from rpnkit.frameworks.torchvision.stock import require_stock_name

__all__ = ["accelerate", "as_source", "published_file", "require_stock_name", "stock_source"]
