"""`deploy`: export, verify, build, time and report."""

from rpnkit.workflows.deploy.request import deploy

__all__ = ["deploy"]
