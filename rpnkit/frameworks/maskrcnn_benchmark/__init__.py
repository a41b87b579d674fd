"""maskrcnn-benchmark's detectors, from a config and a checkpoint alone. That framework no longer installs."""

from rpnkit.frameworks.maskrcnn_benchmark.sources import config_source

__all__ = ["config_source"]
