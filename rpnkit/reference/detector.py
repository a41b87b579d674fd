"""A two-stage detector: its steps, and the networks that those name."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from rpnkit.errors import InputError
from rpnkit.reference.operations import REFERENCE, Entry
from rpnkit.spec import Backend, ModelSpec, Step
from rpnkit.spec.steps import PER_LEVEL


class Detector(nn.Module):
    """What an adapter found in a framework's model.

    `networks` holds a module for each `network` step, under that step's name. In the standard steps they are:
        backbone: images [N, 3, H, W] to a list of feature maps, finest first.
        rpn_head: that list to (objectness, deltas), each a list by level.
        box_head: pooled features [rows, C, P, P] to (class logits, box deltas).
        mask_head: pooled features to mask logits [rows, labels or 1, M, M].
        keypoint_head: pooled features to heat-map logits [rows, keypoints, S, S].
    """

    def __init__(self, spec: ModelSpec, networks: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.spec = spec
        for step in spec.steps_of("network"):
            if step.name not in networks:
                raise InputError(f"The step {step.name} needs a network, but there are only {list(networks)}.")
            self.add_module(step.name, networks[step.name])

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        """The outputs named in `spec.output_names`, from resized, normalised and padded images."""
        tensors = self.trace(images, image_sizes)
        return tuple(tensors[name] for name in self.spec.output_names)

    def trace(self, images: Tensor, image_sizes: Tensor, backend: Backend[Entry] = REFERENCE) -> dict[str, Tensor]:
        """Every tensor that a step writes, under the name that an exported model gives it."""
        inputs = {"images": images, "image_sizes": image_sizes}
        written: dict[str, Any] = {}
        for step in self.spec.steps:
            written |= self.run_step(step, inputs | written, backend)
        return by_file_name(written)

    def run_step(self, step: Step, tensors: Mapping[str, Any], backend: Backend[Entry] = REFERENCE) -> dict[str, Any]:
        """The outputs of one step by name, from its inputs among `tensors`. A `PER_LEVEL` name holds a list."""
        network = [self.get_submodule(step.name)] if step.operation == "network" else []
        outputs = backend[step](step, *network, *(tensors[name] for name in step.inputs))
        return dict(zip(step.outputs, outputs, strict=True))


def by_file_name(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """`tensors`, with each list by level spread out as `features_0`, `features_1` and so on."""
    spread: dict[str, Tensor] = {}
    for name, value in tensors.items():
        if name in PER_LEVEL:
            spread |= {f"{name}_{level}": tensor for level, tensor in enumerate(value)}
        else:
            spread[name] = value
    return spread
