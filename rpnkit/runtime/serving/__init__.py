"""A model repository for Triton Inference Server, and what its client needs."""

from rpnkit.runtime.serving.client import spec_from_config

__all__ = ["spec_from_config"]
