"""The tensors between the stages in one call of a model, made so that two runs can be compared row by row.

A made-up image may hold no objects, and untrained heads give ties, which any rounding reorders. So each head's real
output is noted, and the stage after it is given planted values instead: a few clear objects, and no ties.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from rpnkit.spec import ModelSpec, head_names
from rpnkit.spec.steps import Operation, numbered

PerImage = Sequence[Tensor]  # each image's own part of a tensor, without padding rows

_PROPOSALS, _DETECTIONS = 32, 6  # planted in each image; few, so that the heads cost little
_WHOLE_IMAGE = 4.1  # as a delta, this makes an anchor 60 times as wide, and NMS leaves few such boxes
# Errors are shares of a tensor's largest value. The stages are float32, and their inputs are the same on both sides.
_STAGE_TOLERANCE = 1e-4
TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}
_SMALLEST_SCALE = 1e-2  # an untrained network's output may be so near zero that float16 holds none of it


class Recording:
    def __init__(self, spec: ModelSpec, crowded: bool = False) -> None:
        """`crowded` plants as many proposals and detections as `spec` lets through."""
        self.spec, self.crowded = spec, crowded
        self.inputs: dict[str, Tensor] = {}  # `images` and `image_sizes`
        self.tensors: dict[str, PerImage] = {}  # by the name in an exported file, in the order of the call
        self.planted: dict[str, PerImage] = {}  # what the next stage got in place of those of the same name
        self.returned: dict[str, PerImage] = {}  # what a framework's call gave in the end
        self._random = torch.Generator().manual_seed(0)

    def note_inputs(self, images: Tensor, image_sizes: Sequence[Sequence[int]] | Tensor) -> None:
        sizes = torch.as_tensor(image_sizes, dtype=torch.int32, device=images.device)
        self.inputs = {"images": images.clone(), "image_sizes": sizes}

    def note(self, name: str, per_image: Iterable[Tensor]) -> None:
        self.tensors[name] = [part.clone() for part in per_image]  # the model may go on to change it in place

    def note_rows(self, padded: Mapping[str, Tensor], counts: Tensor) -> None:
        for name, tensor in padded.items():
            self.note(name, (rows[:count] for rows, count in zip(tensor, counts.tolist(), strict=True)))

    def note_features(self, features: Iterable[Tensor]) -> None:
        for level, feature in enumerate(features):
            self.note(f"features_{level}", feature)

    def swap_rpn_head(self, objectness: Sequence[Tensor], deltas: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """Note an RPN head's output, and return the one to plant."""
        planted = [torch.stack(level) for level in zip(*(self._proposals(objectness) for _ in deltas[0]), strict=True)]
        planted = [made_up.to(real) for made_up, real in zip(planted, [*objectness, *deltas], strict=True)]
        for name, real, made_up in zip(head_names(len(deltas)), [*objectness, *deltas], planted, strict=True):
            self.note(name, real)
            self.planted[name] = list(made_up.clone())
        return planted[: len(deltas)], planted[len(deltas) :]

    def swap_box_head(self, logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        """Note a box head's output for the proposals of all images, and return the one to plant.

        A cascade calls this for each of its heads in turn. All find the same objects, with slightly other scores.
        """
        counts = [len(boxes) for boxes in self.tensors["proposal_boxes"]]
        head = sum(name.startswith("class_logits") for name in self.planted)
        logits_name, deltas_name = numbered("class_logits", head), numbered("box_deltas", head)
        self.note(logits_name, logits.split(counts))
        self.note(deltas_name, deltas.flatten(1).split(counts))
        spec = [*self.spec.steps_of("refine_boxes"), *self.spec.steps_of("select_detections")][head].spec
        weights = torch.tensor(spec.box_weights).repeat(math.prod(deltas.shape[1:]) // 4)
        if head:
            made_up = [first + self._nudges(*first.shape).to(first) for first in self.planted["class_logits"]]
        else:
            made_up = [self._class_logits(count).to(logits) for count in counts]
        moves = [(self._nudges(count, len(weights)) * weights).to(deltas) for count in counts]
        self.planted |= {logits_name: made_up, deltas_name: moves}
        return torch.cat(made_up), torch.cat(moves).reshape(deltas.shape)

    def _proposals(self, objectness: Sequence[Tensor]) -> list[Tensor]:
        """One image's objectness for each level, then its deltas."""
        spec, sizes = self.spec.proposals, [level[0].numel() for level in objectness]
        # Every anchor has a score of its own. A few on each level stand out, and only those keep their size.
        evenly_spread = (torch.randperm(sum(sizes), generator=self._random).double() + 1) / sum(sizes)
        logits, deltas = [], []
        for level, shares in zip(objectness, evenly_spread.split(sizes), strict=True):
            anchors, height, width = level.shape[1:]
            wanted = len(shares) if self.crowded else _PROPOSALS // len(sizes)
            chosen = torch.randperm(len(shares), generator=self._random)[:wanted]
            shares = 0.02 + 0.45 * shares
            shares[chosen] += 0.5
            logits.append(_above(spec.score_thresh, shares).logit().reshape(anchors, height, width))
            moves = torch.tensor([0, 0, _WHOLE_IMAGE, _WHOLE_IMAGE]).repeat(len(shares), 1)
            moves[chosen] = self._nudges(len(chosen), 4)
            moves = (moves * torch.tensor(spec.box_weights)).reshape(anchors, height, width, 4)
            deltas.append(moves.permute(0, 3, 1, 2).flatten(0, 1))
        return [*logits, *deltas]

    def _class_logits(self, rows: int) -> Tensor:
        spec = self.spec.detections
        assert spec is not None
        # Far too small for a usual threshold, and still without ties for a threshold of 0.
        ranks = torch.randperm(rows * spec.num_classes, generator=self._random).double() + 1
        scores = (1e-5 / ranks**2).reshape(rows, spec.num_classes)
        chosen = torch.randperm(rows, generator=self._random)[: rows if self.crowded else _DETECTIONS]
        classes = torch.randint(spec.num_classes, chosen.shape, generator=self._random)
        classes[::3] = spec.num_classes - 1  # the last class is always met, and by boxes that compete
        scores[chosen, classes] = _above(spec.score_thresh, torch.linspace(0.9, 0.1, len(chosen)).double())
        background = (1 - scores.sum(1, keepdim=True)).clamp(min=1e-12)
        scores = torch.cat([background, scores] if spec.rules.background_first else [scores, background], 1)
        is_sigmoid = any(step.spec.activation == "sigmoid" for step in self.spec.steps_of("class_scores"))
        return scores.logit() if is_sigmoid else scores.log()

    def _nudges(self, rows: int, columns: int) -> Tensor:
        return 0.15 * torch.randn(rows, columns, generator=self._random)

    def has_boxes(self) -> bool:
        return any(len(boxes) for boxes in self.tensors["boxes"])

    def first_difference(self, actual: Mapping[str, PerImage], tolerance: float = TOLERANCES["fp32"]) -> str | None:
        """A clause about the first tensor in which `actual` differs. `tolerance` is for the networks' outputs."""
        for name, expected in self.tensors.items():
            for expected_part, actual_part in zip(expected, actual[name], strict=True):
                if actual_part.shape != expected_part.shape:
                    return f"{name} is {list(actual_part.shape)}, but should be {list(expected_part.shape)}"
            error = self._error(name, actual)
            if math.isnan(error):
                return f"{name} holds NaN or Inf"
            if error > (_STAGE_TOLERANCE if self._is_selected(name) else tolerance):
                return f"{name} is off by {100 * error:.3g}% of its largest value"
        return None

    def rounding(self, actual: Mapping[str, PerImage]) -> float:
        """The largest error among the networks' outputs, where `first_difference` finds none."""
        return max((self._error(name, actual) for name in self.tensors if not self._is_selected(name)), default=0)

    def _is_selected(self, name: str) -> bool:
        return self._is_written_by(name, "propose", "refine_boxes", "select_detections")

    def _is_written_by(self, name: str, *operations: Operation) -> bool:
        return any(name in step.outputs for step in self.spec.steps if step.operation in operations)

    def _error(self, name: str, tensors: Mapping[str, PerImage]) -> float:
        expected, actual = (torch.cat([*parts]).cpu() for parts in (self.tensors[name], tensors[name]))
        if not expected.numel():
            return 0
        errors = (actual - expected).abs().where(actual != expected, 0)
        if self._is_written_by(name, "pick_class"):  # probabilities: rounding a huge logit may flip a single pixel
            return float(errors.flatten(1).mean(1).max())
        largest = float(expected.abs().nan_to_num(0, 0).max())
        return float(errors.max()) / max(largest, _SMALLEST_SCALE)


def row_counts(spec: ModelSpec) -> dict[str, str]:
    """For each tensor that has padding rows, the name of the one that counts its real rows."""
    counted: dict[str, str] = {}
    for step in spec.steps:
        counts = [name for name in (*step.inputs, *step.outputs) if name.endswith("counts")]
        if counts and step.operation != "roi_align":  # whose rows are packed
            counted |= {name: counts[-1] for name in step.outputs if name != counts[-1]}
    return counted


def _above(threshold: float, shares: Tensor) -> Tensor:
    """Probabilities at `shares` of the way from `threshold` to 1."""
    least = max(threshold, 0)
    return least + (1 - least) * shares
