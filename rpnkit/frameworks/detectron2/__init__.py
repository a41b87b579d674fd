"""The adapter for detectron2's GeneralizedRCNN and ProposalNetwork."""

from rpnkit.frameworks.detectron2.accelerated import accelerate
from rpnkit.frameworks.detectron2.sources import as_source, config_source

__all__ = ["accelerate", "as_source", "config_source"]
