"""TensorRT: our kernels as plugins, the lowerings of an exported file, and the engine builder."""

from rpnkit.plugins.build import BuildResult, build_engine

__all__ = ["BuildResult", "build_engine"]
