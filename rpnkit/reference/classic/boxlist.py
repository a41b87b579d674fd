"""maskrcnn-benchmark's `BoxList` and its operations, with its names, arguments and pixel conventions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.reference.boxes import area, pairwise_iou, sides, with_iou_offset
from rpnkit.reference.suppression import suppress
from rpnkit.spec.coding import as_float32

FLIP_LEFT_RIGHT = 0
FLIP_TOP_BOTTOM = 1


class BoxList:
    """One image's boxes `bbox` [n, 4] float32, with named fields of one entry a box.

    `image_size` is (width, height). `mode` is "xyxy" or "xywh"; corners are inclusive, so a side is x2 - x1 + 1.
    """

    def __init__(self, bbox: Any, image_size: Sequence[Any], mode: str = "xyxy") -> None:
        self.bbox = torch.as_tensor(bbox, dtype=torch.float32)
        if self.bbox.ndim != 2 or self.bbox.shape[1] != 4:
            raise InputError(f"bbox has shape {list(self.bbox.shape)}, but must be [n, 4].")
        self.size, self.mode = image_size, _checked_mode(mode)
        self.extra_fields: dict[str, Any] = {}

    def add_field(self, field: str, field_data: Any) -> None:
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Any:
        return self.extra_fields[field]

    def has_field(self, field: str) -> bool:
        return field in self.extra_fields

    def fields(self) -> list[str]:
        return list(self.extra_fields)

    def copy_with_fields(self, fields: str | Sequence[str], skip_missing: bool = False) -> "BoxList":
        """The same boxes, sharing their storage, with only those fields."""
        copy = BoxList(self.bbox, self.size, self.mode)
        for field in [fields] if isinstance(fields, str) else fields:
            if self.has_field(field):
                copy.add_field(field, self.get_field(field))
            elif not skip_missing:
                raise KeyError(f"{self} has no field {field!r}, only {self.fields()}.")
        return copy

    def convert(self, mode: str) -> "BoxList":
        """These boxes in `mode`; this very object if they are in it already."""
        if _checked_mode(mode) == self.mode:
            return self
        low, rest = self.bbox.split(2, 1)
        rest = sides(self.bbox, 1) if mode == "xywh" else low + (rest - 1).clamp(min=0)
        return self._derive(torch.cat([low, rest], 1), self.size, mode, lambda data: data)

    def resize(self, size: Sequence[Any], *args: Any, **kwargs: Any) -> "BoxList":
        """The boxes on the image resized to (width, height). Fields that are not tensors resize themselves."""
        x, y = (float(new) / float(old) for new, old in zip(size, self.size, strict=True))
        source = self if x == y else self.convert("xyxy")
        scaled = source.bbox * self.bbox.new_tensor([x, y, x, y])
        return self._moved(scaled, size, source.mode, lambda data: data.resize(size, *args, **kwargs))

    def transpose(self, method: int) -> "BoxList":
        """The boxes on the flipped image. As upstream, only the left-right flip takes the last pixel into account."""
        width, height = self.size
        x1, y1, x2, y2 = self.convert("xyxy").bbox.unbind(1)
        if method == FLIP_LEFT_RIGHT:
            x1, x2 = width - x2 - 1, width - x1 - 1
        elif method == FLIP_TOP_BOTTOM:
            y1, y2 = height - y2, height - y1
        else:
            raise NotImplementedError(f"method is {method!r}, but must be FLIP_LEFT_RIGHT or FLIP_TOP_BOTTOM.")
        return self._moved(torch.stack([x1, y1, x2, y2], 1), self.size, "xyxy", lambda data: data.transpose(method))

    def crop(self, box: Sequence[Any]) -> "BoxList":
        """The boxes on the region (left, top, right, bottom). Those left empty stay."""
        left, top, right, bottom = box
        size = (right - left, bottom - top)
        shifted = self.convert("xyxy").bbox - self.bbox.new_tensor([left, top] * 2)
        cropped = torch.minimum(shifted.clamp(min=0), self.bbox.new_tensor(size * 2))
        return self._moved(cropped, size, "xyxy", lambda data: data.crop(box))

    def clip_to_image(self, remove_empty: bool = True) -> "BoxList":
        """Clip the stored columns in place, whatever the mode; then leave out the boxes with no extent."""
        self.bbox[:, 0::2].clamp_(0, self.size[0] - 1)
        self.bbox[:, 1::2].clamp_(0, self.size[1] - 1)
        return self[(sides(self.bbox) > 0).all(1)] if remove_empty else self

    def area(self) -> Tensor:
        return area(self.bbox, 1) if self.mode == "xyxy" else self.bbox[:, 2] * self.bbox[:, 3]

    def to(self, device: torch.device | str) -> "BoxList":
        moved = self.bbox.to(device)
        return self._derive(moved, self.size, self.mode, lambda data: data.to(device) if hasattr(data, "to") else data)

    def __getitem__(self, item: Any) -> "BoxList":
        return self._derive(self.bbox[item], self.size, self.mode, lambda data: data[item])

    def __len__(self) -> int:
        return len(self.bbox)

    def __repr__(self) -> str:
        width, height = self.size
        name = type(self).__name__
        return f"{name}(num_boxes={len(self)}, image_width={width}, image_height={height}, mode={self.mode})"

    def _derive(self, bbox: Tensor, size: Sequence[Any], mode: str, change: Callable[[Any], Any]) -> "BoxList":
        derived = BoxList(bbox, size, mode)
        derived.extra_fields = {field: change(data) for field, data in self.extra_fields.items()}
        return derived

    def _moved(self, bbox: Tensor, size: Sequence[Any], mode: str, move: Callable[[Any], Any]) -> "BoxList":
        """After a change of geometry, which masks and keypoints follow and per-box tensors do not."""
        moved = self._derive(bbox, size, mode, lambda data: data if isinstance(data, Tensor) else move(data))
        return moved.convert(self.mode)


def cat_boxlist(bboxes: Sequence[BoxList]) -> BoxList:
    """Join lists of one size, mode and set of fields. The result has the class of the first."""
    if not bboxes:
        raise InputError("cat_boxlist needs at least one BoxList.")
    first = bboxes[0]
    for other in bboxes[1:]:
        if (tuple(other.size), other.mode, set(other.fields())) != (tuple(first.size), first.mode, set(first.fields())):
            raise InputError(
                f"Cannot join {first} with fields {first.fields()} and {other} with fields {other.fields()}: "
                "the size, mode and field names must be equal."
            )
    joined = type(first)(torch.cat([boxes.bbox for boxes in bboxes]), first.size, first.mode)
    for field in first.fields():
        parts = [boxes.get_field(field) for boxes in bboxes]
        joined.add_field(field, parts[0] if len(parts) == 1 else torch.cat(parts))
    return joined


def boxlist_nms(boxlist: BoxList, nms_thresh: float, max_proposals: int = -1, score_field: str = "scores") -> BoxList:
    """Greedy NMS on IoU > `nms_thresh`; a threshold of 0 or less returns `boxlist` untouched.

    As upstream, the survivors keep the order that they came in, and a positive `max_proposals` takes the first ones.
    """
    if nms_thresh <= 0:
        return boxlist
    corners = boxlist.convert("xyxy")
    order = corners.get_field(score_field).argsort(descending=True, stable=True)
    compared = with_iou_offset(corners.bbox[order], 1)
    kept = order[suppress(compared, torch.zeros_like(order), as_float32(nms_thresh), len(order), len(order))]
    return corners[kept.sort().values[: max_proposals if max_proposals > 0 else None]].convert(boxlist.mode)


def boxlist_iou(boxlist1: BoxList, boxlist2: BoxList) -> Tensor:
    """[n, m]: the IoU of every pair."""
    if tuple(boxlist1.size) != tuple(boxlist2.size):
        raise RuntimeError(f"{boxlist1} and {boxlist2} must have the same image size. Resize one of them.")
    return pairwise_iou(boxlist1.convert("xyxy").bbox, boxlist2.convert("xyxy").bbox, 1)


def remove_small_boxes(boxlist: BoxList, min_size: float) -> BoxList:
    """The boxes with both sides >= `min_size`."""
    return boxlist[(boxlist.convert("xywh").bbox[:, 2:] >= min_size).all(1).nonzero()[:, 0]]


def _checked_mode(mode: str) -> str:
    if mode not in ("xyxy", "xywh"):
        raise InputError(f"mode is {mode!r}, but must be 'xyxy' or 'xywh'.")
    return mode
