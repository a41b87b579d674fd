"""mmdetection 3's configs. The defaults are those of its RPNHead, AnchorGenerator and DeltaXYWHBBoxCoder."""

from typing import Any

from rpnkit.errors import InputError
from rpnkit.spec.configs.settings import REQUIRED, Settings, shown
from rpnkit.spec.limits import MAX_ANCHORS_PER_CELL

MARKERS = "model"
SOFT_NMS_KEYS = ("method", "min_score", "sigma")  # which `--set ...type=nms` leaves behind


def translate(settings: Settings, dialect: str) -> dict[str, Any]:
    # Trackers and semi-supervised models wrap a detector.
    model = "model.detector" if settings.has("model.detector") else "model"
    head, test = f"{model}.rpn_head", f"{model}.test_cfg.rpn"
    generator, coder = f"{head}.anchor_generator", f"{head}.bbox_coder"
    if not settings.has(head):
        raise InputError(f"{shown(settings.get(f'{model}.type', 'The model'))} has no RPN: there is no {head}.")
    for section, kind in ((head, "RPNHead"), (generator, "AnchorGenerator"), (coder, "DeltaXYWHBBoxCoder")):
        if _last_name(given := settings.get(f"{section}.type", kind)) != kind:
            raise InputError(f"{section}.type is {shown(given)}, which is not supported. rpnkit supports {kind!r}.")
    if not settings.flag(f"{head}.loss_cls.use_sigmoid", not settings.has(f"{head}.loss_cls")):
        raise InputError(f"{head}.loss_cls.use_sigmoid is not True: a softmax RPN head is not supported.")
    settings.insist(f"{coder}.clip_border", True, otherwise="proposals are always clipped")
    settings.insist(f"{coder}.add_ctr_clamp", False, otherwise="centres are never clamped")
    require_plain_nms(settings, f"{test}.nms")
    fields = settings.copy(
        pre_nms_top_n=(f"{test}.nms_pre", -1),
        min_size=(f"{test}.min_bbox_size", -1),
        box_means=(f"{coder}.target_means", [0.0] * 4),
        post_nms_top_n=(f"{test}.max_per_img", REQUIRED),
        fpn_post_nms_top_n=(f"{test}.max_per_img", REQUIRED),
        nms_thresh=(iou_threshold_key(settings, f"{test}.nms"), REQUIRED),
    )
    fields["box_weights"] = [1 / std for std in settings.numbers(f"{coder}.target_stds", [1.0] * 4)]
    fields |= _anchors(settings, generator)
    harmless = {
        f"{generator}.": "use_box_type _scope_ octave_base_scale scales_per_octave base_sizes",
        f"{coder}.": "use_box_type _scope_ ctr_clamp",
        f"{test}.": "score_thr nms.split_thr",  # RPNHead never reads the first; the second changes only speed
        f"{test}.nms.": " ".join([*SOFT_NMS_KEYS, "iou_thr"]),
    }
    settings.check_unread(harmless, closed=harmless)
    return fields | {"dialect": dialect}


def require_plain_nms(settings: Settings, section: str) -> None:
    kind = _last_name(settings.get(f"{section}.type", "nms"))
    if kind != "nms":
        name = {"soft_nms": "soft-NMS", "nms_rotated": "NMS of rotated boxes"}.get(kind, "that kind of NMS")
        raise InputError(
            f"{section}.type is {kind!r}: {name} is not supported, only ordinary NMS. "
            f"--set {section}.type=nms gives that, and so other boxes."
        )
    for key, default in (("class_agnostic", False), ("offset", 0), ("score_threshold", 0)):
        settings.insist(f"{section}.{key}", default, otherwise="only ordinary NMS in each level or class is supported")
    settings.insist(f"{section}.max_num", -1, otherwise="use max_per_img")


def iou_threshold_key(settings: Settings, section: str) -> str:
    """mmcv still takes its older name."""
    key, older = f"{section}.iou_threshold", f"{section}.iou_thr"
    return older if settings.has(older) and not settings.has(key) else key


def _last_name(kind: Any) -> str:
    """A config gives a class or a function itself, or names it, perhaps with its scope or its module."""
    return getattr(kind, "__name__", shown(kind).strip("'")).rpartition(".")[2]


def _anchors(settings: Settings, section: str) -> dict[str, Any]:
    # The head's default generator is replaced whole, not key by key.
    given = settings.has(f"{section}.type")
    strides = settings.numbers(f"{section}.strides", REQUIRED if given else [4, 8, 16, 32, 64])
    ratios = settings.numbers(f"{section}.ratios", REQUIRED if given else [0.5, 1.0, 2.0])
    if settings.has(f"{section}.octave_base_scale"):
        settings.insist(f"{section}.scales", None, otherwise="octave_base_scale is given too")
        base, steps = settings.get(f"{section}.octave_base_scale"), settings.get(f"{section}.scales_per_octave")
        if not (isinstance(base, int | float) and 0 < base < 1e9 and steps in range(1, MAX_ANCHORS_PER_CELL + 1)):
            raise InputError(f"{section} needs a positive octave_base_scale and a count in scales_per_octave.")
        scales = [base * 2 ** (step / steps) for step in range(int(steps))]
    else:
        scales = settings.numbers(f"{section}.scales", REQUIRED if given else [8, 16, 32])
    bases = settings.numbers(f"{section}.base_sizes") if settings.has(f"{section}.base_sizes") else strides
    if bases != strides:
        settings.insist(f"{section}.center_offset", 0, otherwise="an offset is not supported together with base_sizes")
    settings.insist(f"{section}.centers", None, otherwise="anchors with their own centres are not supported")
    if not settings.flag(f"{section}.scale_major", True) and len(scales) > 1 and len(ratios) > 1:
        raise InputError(f"{section}.scale_major is False: that order of the anchors is not supported.")
    if len(bases) * len(scales) > MAX_ANCHORS_PER_CELL**2:
        raise InputError(f"{section} has {len(bases):,} levels of {len(scales):,} scales, far past the limits.")
    return settings.copy(anchor_offset=(f"{section}.center_offset", 0.0)) | {
        "strides": strides,
        "anchor_sizes": [[base * scale for scale in scales] for base in bases],
        "aspect_ratios": ratios,
    }
