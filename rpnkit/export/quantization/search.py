"""Choosing the layers that stay in float32, so that the model keeps enough of its objects."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from rpnkit.errors import InputError
from rpnkit.export.norms import fold_norms
from rpnkit.export.quantization.balancing import balance_channels
from rpnkit.export.quantization.calibration import Found, channel_ranges, observe, run
from rpnkit.export.quantization.layers import Layer, find_layers
from rpnkit.export.quantization.photos import Photo, network_inputs
from rpnkit.export.quantization.rounding import with_int8_layers
from rpnkit.export.quantization.weights import round_weights
from rpnkit.runtime.agreement import Agreement, box_ious, measure_agreement
from rpnkit.runtime.formats.bodies import select_bodies
from rpnkit.spec import ModelSpec
from rpnkit.spec.quantization import DEFAULT_MIN_AGREEMENT, AgreementRule, QuantizationSpec

_RULE = AgreementRule()
# Each layer's harm takes a run of its own, so it is measured on the fullest photos only: more for a small model.
_HARM_PHOTOS = (2, 6)
_HARM_MULTIPLICATIONS = 1e11
# A float layer costs the conversions around it too: about this share of the whole model's arithmetic.
_CONVERSION_COST = 0.01

Progress = Callable[[str], object]


def quantize_networks(
    model: ir.Model, spec: ModelSpec, photos: Sequence[Photo], min_agreement: float | None, progress: Progress
) -> tuple[ir.Model, QuantizationSpec]:
    """The traced float32 `model` with as many layers in INT8 as `min_agreement` allows, and the record of that.

    The agreement is measured with the rounding of `spec.target`. `model` itself is left equivalent, but rescaled.
    """
    min_agreement = DEFAULT_MIN_AGREEMENT if min_agreement is None else float(min_agreement)
    trials = _Trials(model, spec, photos, progress)
    layers = trials.layers
    if min_agreement == 0:
        in_float: list[Layer] = []
        agreement = trials.agreement(in_float)
    else:
        in_float, agreement = _protect(trials, min_agreement, progress)
    record = QuantizationSpec(
        min_agreement=min_agreement,
        rule=_RULE,
        photos=len(photos),
        objects=agreement.objects,
        kept=agreement.kept,
        int8_layers=len(layers) - len(in_float),
        float_layers=tuple(layer.name for layer in in_float),
        int8_share=trials.share([layer for layer in layers if layer not in in_float]),
    )
    return trials.quantized([layer for layer in layers if layer not in in_float]), record


class _Trials:
    """A calibrated model, to be tried with any of its layers in INT8."""

    def __init__(self, model: ir.Model, spec: ModelSpec, photos: Sequence[Photo], progress: Progress) -> None:
        self.model, self.spec, self.photos = model, spec, photos
        progress(f"Calibrating on {len(photos)} photo(s)")
        fold_norms(model)
        balance_channels(model, spec, channel_ranges(model, spec, photos))
        self.layers = find_layers(model.graph, spec)
        if not self.layers:
            raise InputError("The model has no convolution or linear layer to put in INT8. Export it in fp32.")
        self.observed = observe(model, spec, self.layers, photos)
        self.confident = [int((found.scores > _RULE.min_score).sum()) for found in self.observed.found]
        progress("Rounding the weights")
        self.weights = {layer: round_weights(layer, self.observed) for layer in self.layers}

    def quantized(self, in_int8: Sequence[Layer]) -> ir.Model:
        return with_int8_layers(self.model, {layer: self.weights[layer] for layer in in_int8}, self.observed)

    def share(self, layers: Sequence[Layer]) -> float:
        """Of all the layers' multiplications."""
        multiplications = self.observed.multiplications
        return sum(multiplications[layer] for layer in layers) / sum(multiplications.values())

    def agreement(self, in_float: Sequence[Layer]) -> Agreement:
        in_int8 = [layer for layer in self.layers if layer not in in_float]
        return measure_agreement(self._compare(in_int8, range(len(self.photos))), _RULE)

    def harm(self, layer: Layer) -> float:
        """How far the objects move, on average, when only `layer` is in INT8. At 1 they are all lost."""
        affordable = _HARM_MULTIPLICATIONS * len(self.photos) / sum(self.observed.multiplications.values())
        fullest = np.argsort(self.confident, kind="stable")[::-1][: int(np.clip(affordable, *_HARM_PHOTOS))]
        return float(np.mean([move for pair in self._compare([layer], fullest.tolist()) for move in _moves(*pair)]))

    def _compare(self, in_int8: Sequence[Layer], positions: Sequence[int]) -> list[tuple[Found, Found]]:
        model = self.quantized(in_int8)
        if self.spec.target != "cpu":
            select_bodies(model, self.spec.target)
        results = run(model, network_inputs(self.spec, [self.photos[position] for position in positions]))
        return [
            (self.observed.found[position], Found.of(outputs))
            for position, outputs in zip(positions, results, strict=True)
        ]


def _protect(trials: _Trials, min_agreement: float, progress: Progress) -> tuple[list[Layer], Agreement]:
    """The layers to leave in float, the most harmful first, and the agreement that this gives."""
    objects = sum(trials.confident)
    if not objects:
        raise InputError(
            f"The model finds no object that scores over {_RULE.min_score} in the calibration photos, so INT8's loss "
            "cannot be measured. Give photos that hold its objects, or accept any loss with --min-agreement 0."
        )
    # The agreement cannot see what happens after the boxes are chosen, so masks and keypoints are not put at risk.
    unseen = [layer for layer in trials.layers if layer.follows_detections]
    candidates = [layer for layer in trials.layers if not layer.follows_detections]
    agreement = trials.agreement(unseen)
    if agreement.kept / objects >= min_agreement:
        return unseen, agreement

    harm_for_cost = {}
    for number, layer in enumerate(candidates, 1):
        progress(f"Measuring the harm of layer {number} of {len(candidates)}")
        # The layers' errors are independent, so it is their squares that add up.
        harm_for_cost[layer] = trials.harm(layer) ** 2 / (trials.share([layer]) + _CONVERSION_COST)
    candidates.sort(key=harm_for_cost.__getitem__, reverse=True)

    # Bisect for how many stay in float. With all of them, it is the float32 model.
    too_few, enough, agreement = 0, len(candidates), Agreement(objects, objects)
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        progress(f"Trying {len(candidates) - count} of {len(trials.layers)} layers in INT8")
        tried = trials.agreement([*candidates[:count], *unseen])
        if tried.kept / objects >= min_agreement:
            enough, agreement = count, tried
        else:
            too_few = count
    return [*candidates[:enough], *unseen], agreement


def _moves(expected: Found, found: Found) -> list[float]:
    """For each object, the way to its nearest match, as a share of what the rule allows. Fainter objects count too."""
    moves = []
    for row in np.flatnonzero(expected.scores > _RULE.min_score / 2):
        in_place = (1 - box_ious(expected.boxes[row], found.boxes)) / (1 - _RULE.min_iou)
        in_score = np.abs(found.scores - expected.scores[row]) / _RULE.max_score_change
        moves.append(float(np.maximum(in_place, in_score)[found.labels == expected.labels[row]].min(initial=1)))
    return moves
