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


def _call(mode, function, arguments):
    if os.environ.get("TRITON_INTERPRET", "0") == mode:
        return function(*arguments)
    # Pickled here, so that the worker imports Triton only after its mode is set.
    return pickle.loads(_worker().submit(_serve, mode, pickle.dumps((function, arguments))).result())


@cache
def _worker():
    return ProcessPoolExecutor(1, get_context("spawn"))


def _serve(mode, request):
    os.environ["TRITON_INTERPRET"] = mode
    function, arguments = pickle.loads(request)
    return pickle.dumps(function(*arguments))
