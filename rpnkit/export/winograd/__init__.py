"""Winograd's minimal filtering for wide 3x3 convolutions on a CPU, in standard operators."""

from rpnkit.export.winograd.rewriting import add_winograd_bodies, is_winograd_call

__all__ = ["add_winograd_bodies", "is_winograd_call"]
