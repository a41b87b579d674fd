"""The adapter for mmdetection 3's Faster, Mask and Cascade R-CNN, and for its RPN."""

from rpnkit.frameworks.mmdetection.sources import as_source, config_source

__all__ = ["as_source", "config_source"]
