"""Running many photos on Ray."""

from rpnkit.runtime.scale_out.job import run_on_ray

__all__ = ["run_on_ray"]
