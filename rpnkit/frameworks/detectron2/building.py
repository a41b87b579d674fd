"""What building a model from a YAML config and from a LazyConfig have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from rpnkit.errors import InputError, RequirementError
from rpnkit.frameworks.live.refusals import describe_error
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.spec import limits

Built = TypeVar("Built")

_CLASS_SCORES = ("roi_heads.box_predictor.cls_score.weight", "roi_heads.box_predictor.0.cls_score.weight")


def checked_class_count(key: str, configured: Any, checkpoint: Checkpoint | None) -> int:
    """The checkpoint's if it has one: people set the count in their training script, and deploy the zoo's config."""
    tensors = checkpoint.tensors if checkpoint else {}
    stored = [len(tensors[name]) - 1 for name in _CLASS_SCORES if name in tensors and tensors[name].ndim == 2]
    count = stored[0] if stored else configured
    if type(count) is not int or not 1 <= count <= limits.MAX_CLASSES:
        raise InputError(f"{key} is {count!r:.60}, but must be 1 to {limits.MAX_CLASSES}.")
    return count


def seeded_build(path: str, build: Callable[[], Built]) -> Built:
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that `verify` builds the same random weights as `export` did
            return build()
    except ImportError as error:
        raise RequirementError(
            f"The model of {path} imports something that is missing: {error}. Use the environment that trained it."
        ) from error
    except Exception as error:  # a config chooses what is called, and with what
        raise InputError(
            f"detectron2 cannot build the model of {path}: {describe_error(error)}. "
            "If it has parts of your own, build it in a function and give FILE.py:function."
        ) from error
