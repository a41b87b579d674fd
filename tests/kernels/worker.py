"""Triton chooses at import whether it interprets or compiles, so the other of the two needs a second process."""

import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context


def interpreting(function, *arguments):
    return _call("1", function, arguments)


def compiling(function, *arguments):
    return _call("0", function, arguments)


def compiling_apart(function, *arguments):
    """Never in this process, for what changes `sys.modules`."""
    return _call("0", function, arguments, apart=True)


def _call(mode, function, arguments, apart=False):
    if os.environ.get("TRITON_INTERPRET", "0") == mode and not apart:
        return function(*arguments)
    # Pickled here, so that the worker imports Triton only after its mode is set.
    return pickle.loads(_worker(mode).submit(_serve, mode, pickle.dumps((function, arguments))).result())


@cache
def _worker(_mode):
    return ProcessPoolExecutor(1, get_context("spawn"))


def _serve(mode, request):
    os.environ["TRITON_INTERPRET"] = mode
    function, arguments = pickle.loads(request)
    return pickle.dumps(function(*arguments))
