"""torchvision's own trained weights: fetching them, and knowing them when they are given as a file."""

from pathlib import Path
from typing import Any

import torch
from torchvision.models import get_model_weights

from rpnkit.errors import RequirementError
from rpnkit.files import StrPath
from rpnkit.frameworks.live.refusals import describe_error
from rpnkit.frameworks.loading.checkpoints import Checkpoint, read_checkpoint

# On loading their COCO_V1 weights, torchvision sets these models' norms to an eps of 0.
_TRAINED_WITH_NO_EPS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "keypointrcnn_resnet50_fpn")
_LARGE_LAYER = "roi_heads.box_head.fc7.weight"
_RELATED = 0.3  # a million weights that started at random have a cosine of about 0.001


def named_weights(name: str, text: object) -> Any:
    """The weights of the model `name` that `text` names, as in DEFAULT or MaskRCNN_ResNet50_FPN_Weights.COCO_V1."""
    known = get_model_weights(name)
    return known.__members__.get(text.removeprefix(f"{known.__name__}.")) if isinstance(text, str) else None


def published_file(name: str, text: StrPath | None) -> Path | None:
    """The file in PyTorch's cache, downloaded if need be. None unless `text` names published weights."""
    weights = named_weights(name, text)
    if weights is None or Path(str(text)).is_file():
        return None
    path = _cached(weights)
    if not path.is_file():
        try:
            weights.get_state_dict(check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise RequirementError(
                f"torchvision could not download {weights.url} ({describe_error(error)}). "
                f"Fetch it on another machine, and give it with --weights FILE or put it at {path}."
            ) from error
    return path


def recognise(name: str, checkpoint: Checkpoint) -> tuple[Any, bool]:
    """The published weights that `checkpoint` is, or is only named after; and whether it surely is them."""
    path = Path(checkpoint.path)
    for weights in get_model_weights(name):
        cached = _cached(weights)  # its name ends with the start of its hash
        if path == cached or checkpoint.sha256.startswith(cached.stem.rpartition("-")[2]):
            return weights, True
        if path.name == cached.name:
            return weights, False
    return None, False


def ancestor_in_cache(name: str, checkpoint: Checkpoint) -> Any:
    """The published weights that `checkpoint` was fine-tuned from, if they change a setting and are in the cache."""
    given = checkpoint.tensors.get(_LARGE_LAYER)
    for weights in get_model_weights(name):
        if given is not None and settings_of(name, weights) and _cached(weights).is_file():
            published = read_checkpoint(_cached(weights)).tensors.get(_LARGE_LAYER)
            if published is not None and published.shape == given.shape:
                likeness = torch.cosine_similarity(given.flatten().float(), published.flatten().float(), dim=0)
                if likeness > _RELATED:
                    return weights
    return None


def settings_of(name: str, weights: Any) -> dict[str, Any]:
    """What torchvision changes in the model `name` when it loads `weights`, which may be None."""
    return {"norm_eps": 0} if name in _TRAINED_WITH_NO_EPS and weights and weights.name == "COCO_V1" else {}


def _cached(weights: Any) -> Path:
    return Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
