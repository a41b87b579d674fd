"""Joining a Ray cluster, or starting a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from rpnkit.errors import InputError, RequirementError


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Be connected to `address`, or else to the caller's own Ray, or else to a local one that ends with the block."""
    if ray.is_initialized():
        if address:
            raise InputError(f"This process is connected to Ray already, so it cannot join {address}.")
        yield
        return
    if address and "://" in address:
        raise InputError(f"Ray Data does not work through Ray Client ({address}). Run on a node, with --ray auto.")
    with ExitStack() as stack:
        _set_variable(stack, "RAY_USAGE_STATS_ENABLED", "0")
        if address in (None, "local"):
            _keep_private(stack)
        stack.callback(ray.shutdown)
        try:
            ray.init(address or "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise RequirementError(f"Cannot reach Ray at {address or 'this machine'}: {error}") from error
        yield


def _keep_private(stack: ExitStack) -> None:
    """Ray runs whatever it is sent, so a local one listens on loopback only. It also contacts no other host."""
    from ray._private import node, ray_constants

    # The single-machine mode that is Ray's default on macOS and Windows; the variable is for its child processes.
    _set_variable(stack, ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
    _set_attribute(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
    # With no dashboard this process serves only the usage statistics, and it queries the clouds' metadata
    # addresses even when they are turned off. Ray has no option to leave it out.
    _set_attribute(stack, node.Node, "start_api_server", lambda *arguments, **options: None)


def _set_variable(stack: ExitStack, name: str, value: str) -> None:
    """Until `stack` closes."""
    if name in os.environ:
        stack.callback(os.environ.update, {name: os.environ[name]})
    else:
        stack.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _set_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Until `stack` closes. These names are private to Ray, so one that is gone must stop the job."""
    if not hasattr(owner, name):
        raise RequirementError(
            f"Ray {ray.__version__} has no {name}, so rpnkit cannot keep a local Ray private. "
            "Install an earlier Ray, or start one yourself and give its address."
        )
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
