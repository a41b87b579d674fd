"""A framework's result in the form that the runtime gives, but with the masks that the framework pasted itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rpnkit.runtime import Detections
from rpnkit.runtime.detections import Decoded
from rpnkit.runtime.masks.decoder import PastedMasks
from rpnkit.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class OwnDetections(Detections):
    pasted_masks: NDArray[np.bool_] | None = None  # [n, height, width]

    @classmethod
    def from_tensors(
        cls, spec: ModelSpec, photo_size: tuple[int, int], rows: Mapping[str, Tensor], pasted: Tensor | None = None
    ) -> "OwnDetections":
        """`rows` are as `from_rows` takes them, on any device."""
        arrays = {name: (t.float() if t.is_floating_point() else t.int()).cpu().numpy() for name, t in rows.items()}
        found = cls.from_rows(spec, photo_size, arrays)
        assert isinstance(found, cls)
        return found if pasted is None else replace(found, pasted_masks=pasted.cpu().numpy())

    def select(self, rows: NDArray[Any] | slice) -> Detections:
        chosen = super().select(rows)
        assert isinstance(chosen, OwnDetections)
        return chosen if self.pasted_masks is None else replace(chosen, pasted_masks=self.pasted_masks[rows])

    def decoded(self, name: str) -> Decoded:
        if name == "masks" and self.pasted_masks is not None and name not in self._decoded:
            self._decoded[name] = _AlreadyPasted(self.pasted_masks)
        return super().decoded(name)


class _AlreadyPasted(PastedMasks):
    def __init__(self, masks: NDArray[np.bool_]) -> None:
        self._photo_size = (masks.shape[1], masks.shape[2])
        self._edges = [np.flatnonzero(np.diff(mask.ravel("F"), prepend=False, append=False)) for mask in masks]
