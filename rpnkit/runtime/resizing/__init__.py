"""Resizing and normalising a photo. It is imported on use, so that loading a post-processor does not load OpenCV."""

from rpnkit.runtime.resizing.photo import resize_into

__all__ = ["resize_into"]
