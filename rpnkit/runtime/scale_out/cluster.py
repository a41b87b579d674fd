"""Joining a Ray cluster, or starting a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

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
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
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
    stack.enter_context(patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # With no dashboard this process serves only the usage statistics, and it queries the clouds' metadata
    # addresses even when they are turned off. Ray has no option to leave it out.
    stack.enter_context(patch.object(node.Node, "start_api_server"))
