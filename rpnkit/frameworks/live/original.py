"""A model run by its own code, which is what an export is compared with."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rpnkit.frameworks.live.borrowing import borrowed, use_float32
from rpnkit.frameworks.live.recording import Recording
from rpnkit.runtime import Detections
from rpnkit.runtime.masks.decoder import PastedMasks
from rpnkit.runtime.pixels import Pixels
from rpnkit.runtime.preprocessing import Size, padded_size
from rpnkit.spec import ModelSpec, PreprocessSpec


class ProposalsReached(Exception):
    """Ends a detector's call where only its proposals are wanted."""


class Original(ABC):
    """`model` is the user's very model. It is changed only inside `running`, which undoes that."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        self.model, self.spec = model, spec

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model in eval mode, with the settings that `--set` gave."""
        with borrowed(self.model), torch.no_grad():
            self.model.__class__ = framework_class(self.model)
            self.model.eval()
            self._apply_settings()
            yield

    def _apply_settings(self) -> None:  # noqa: B027 (most models have none)
        pass

    @abstractmethod
    def call(self, photo: Pixels) -> Any:
        """Inside `running`: the bare call on one photo, with its result in the framework's own form."""

    @abstractmethod
    def inputs(self, photo: Pixels) -> dict[str, NDArray]: ...

    @abstractmethod
    def detect(self, photo: Pixels) -> Detections: ...

    def record(
        self, batch: int, height: int, width: int, device: str | None = None, crowded: bool = False
    ) -> Recording:
        """The call in float32, on made-up photos that come to the padded size `height` x `width`."""
        recording, recipe = Recording(self.spec, crowded), self.spec.preprocess
        # Photos of several sizes show whether each image's boxes are clipped to its own.
        margin = min(height, width) // 12 if recipe is None or recipe.min_size else 0
        sizes = [(height - margin * (i % 2), width - margin * (i % 3)) for i in range(batch)]
        photos = [made_up_photo(*size, recipe, seed) for seed, size in enumerate(sizes)]
        with self.running():
            use_float32(self.model, device)
            with torch.autocast(self.device.type, enabled=False):
                self._record(photos, recording)
        return recording

    @abstractmethod
    def _record(self, photos: Sequence[Pixels], recording: Recording) -> None:
        """Call the model on `photos` as one batch. The first is the largest, and is not to be resized."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters(), torch.empty(0)).dtype


def framework_class(model: Any) -> type:
    """The class of `model`, or the one that it had before `accelerate`."""
    return getattr(type(model), "framework_class", type(model))


def only_size(recipe: PreprocessSpec | None) -> Size | None:
    """The padded size, if every photo comes to the same one."""
    if recipe is None:
        return None
    smallest = padded_size(recipe, recipe.fixed_size or (1, 1))
    return smallest if recipe.fixed_size or (recipe.min_size and recipe.max_size <= min(smallest)) else None


def made_up_photo(height: int, width: int, recipe: PreprocessSpec | None, seed: int = 0) -> Pixels:
    """Patches of colour under noise, so that coarse feature maps vary too."""
    random, channels = np.random.default_rng(seed), recipe.channels if recipe else 3
    patches = random.integers(192, size=(height // 13 + 1, width // 19 + 1, channels), dtype=np.uint8)
    noise = random.integers(64, size=(height, width, channels), dtype=np.uint8)
    return patches.repeat(13, 0).repeat(19, 1)[:height, :width] + noise


def host_detections(spec: ModelSpec, photo: Pixels, rows: Mapping[str, Tensor], pasted: Tensor | None) -> Detections:
    """A framework's result in the runtime's form, but with the masks [n, H, W] that the framework pasted itself."""
    size = (photo.shape[0], photo.shape[1])
    arrays = {name: (t.float() if t.is_floating_point() else t.int()).cpu().numpy() for name, t in rows.items()}
    found = Detections.from_rows(spec, size, arrays)
    if pasted is None:
        return found
    edges = [np.flatnonzero(np.diff(mask.ravel("F"), prepend=False, append=False)) for mask in pasted.cpu().numpy()]
    return found.with_decoded("masks", PastedMasks(edges, size))


def host_inputs(images: Tensor, image_sizes: Any) -> dict[str, NDArray]:
    return {"images": images.float().cpu().numpy(), "image_sizes": np.array(image_sizes, np.int32)}
