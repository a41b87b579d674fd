"""Checking and converting the arrays that a caller hands to `infer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError, unknown_name
from rpnkit.runtime.backends import dlpack
from rpnkit.runtime.backends.runner import Feeds, Runner
from rpnkit.runtime.preprocessing import check_image_size, network_size, recipe_of
from rpnkit.spec import ModelSpec, check_head_shapes, limits
from rpnkit.spec.shapes import check_padding


def checked_feeds(runner: Runner, arrays: Mapping[str, Any]) -> Feeds:
    """The model's inputs among `arrays`, contiguous and in its types. Arrays that are so already are not copied."""
    _check_names(runner, arrays)
    feeds: dict[str, NDArray[Any] | dlpack.DeviceArray] = {}
    for name in runner.spec.input_names:
        array, dtype = arrays[name], runner.input_types[name]
        if isinstance(array, np.ndarray) or not dlpack.is_on_gpu(array):
            feeds[name] = _on_host(name, array, dtype)
        elif runner.gpu is None:
            raise InputError(f"{name} is on a GPU, but the model is on the CPU. Load it with device='cuda'.")
        else:
            feeds[name] = dlpack.borrow(name, array, dtype, runner.gpu, runner.stream)
    check_shapes(runner.spec, feeds)
    return feeds


def _check_names(runner: Runner, arrays: Mapping[str, Any]) -> None:
    names = runner.input_types
    if not isinstance(arrays, Mapping):
        raise InputError(f"infer takes a dict of arrays named {', '.join(names)}, not a {type(arrays).__name__}.")
    if arrays.keys() == names.keys():
        return
    others = [str(name) for name in arrays if name not in names]
    if missing := [name for name in names if name not in arrays]:
        hint = unknown_name("input", others[0], missing) if others else f"The model takes {', '.join(names)}."
        raise InputError(f"The input {missing[0]!r} is missing. {hint}")
    levels = runner.spec.proposals.levels
    if "objectness_0" in names and (extra := f"objectness_{levels}") in others:
        raise InputError(f"The inputs have {extra}, but the model has only {levels} level(s). Check the spec.")


def _on_host(name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from error
    if name == "image_sizes":
        sides = array.ravel().tolist()
        if array.dtype.kind not in "iuf" or not all(1 <= side <= limits.MAX_SIDE and side % 1 == 0 for side in sides):
            raise InputError(
                f"image_sizes holds {sides[:8]}, but must hold whole numbers from 1 to {limits.MAX_SIDE:,}: "
                "each image's height, then its width."
            )
    elif name == "photos":
        if array.dtype != np.uint8:
            raise InputError(f"photos is {array.dtype}, but must be uint8: RGB pixels from 0 to 255, as decoded.")
    elif array.dtype.kind != "f":
        hint = " For photos, call `detect` or `preprocess`." if name == "images" else ""
        raise InputError(f"{name} is {array.dtype}, but must be float16, float32 or float64.{hint}")
    return np.ascontiguousarray(array, dtype)


def check_shapes(spec: ModelSpec, feeds: Feeds) -> None:
    """Raise unless `feeds`, in the order of `spec.input_names`, have shapes that the model takes."""
    if "photos" in spec.input_names:
        _check_photos(spec, feeds["photos"].shape)
    elif "images" in spec.input_names:
        _check_images(spec, feeds)
    else:
        *shapes, sizes_shape = (array.shape for array in feeds.values())
        levels = spec.proposals.levels
        check_head_shapes(spec.proposals, shapes[:levels], shapes[levels:], sizes_shape)
        if isinstance(sizes := feeds["image_sizes"], np.ndarray):
            check_padding(spec.proposals, shapes[:levels], sizes.tolist())


def _check_photos(spec: ModelSpec, shape: tuple[int, ...]) -> None:
    channels = recipe_of(spec).channels
    if len(shape) != 4 or shape[3] != channels or not 1 <= shape[0] <= limits.MAX_BATCH:
        channels_first = len(shape) == 4 and shape[1] == channels and shape[3] != channels
        raise InputError(
            f"photos has shape {list(shape)}, but must be [N, H, W, {channels}], with N from 1 to {limits.MAX_BATCH}."
            + (" It looks channels-first: transpose it with (0, 2, 3, 1)." if channels_first else "")
        )
    check_image_size("Each of the photos", *shape[1:3])
    network_size(spec, shape[1:3])


def _check_images(spec: ModelSpec, feeds: Feeds) -> None:
    shape, sizes = feeds["images"].shape, feeds["image_sizes"]
    channels = spec.preprocess.channels if spec.preprocess else 3
    if len(shape) != 4 or shape[1] != channels or not 1 <= shape[0] <= limits.MAX_BATCH:
        channels_last = len(shape) == 4 and shape[1] != channels and shape[3] == channels
        raise InputError(
            f"images has shape {list(shape)}, but must be [N, {channels}, H, W], with N from 1 to {limits.MAX_BATCH}."
            + (" It looks channels-last: transpose it with (0, 3, 1, 2)." if channels_last else "")
        )
    check_image_size("Each of the images", *shape[2:])
    if spec.valid_sizes:
        spec.valid_sizes.check(*shape[2:])
    if sizes.shape != (shape[0], 2):
        raise InputError(f"image_sizes has shape {list(sizes.shape)}, but must be [{shape[0]}, 2]: height, then width.")
    if isinstance(sizes, np.ndarray) and (sizes > shape[2:]).any():
        raise InputError(
            f"image_sizes reaches {sizes.max(axis=0).tolist()}, but the images are only {list(shape[2:])}. "
            "Give each image's height, then its width, after resizing and before padding."
        )
