import pytest
import torch

from rpnkit import reference
from rpnkit.spec import DetectionSpec
from support.kernel_jobs import Job, pooling, selecting
from tests.kernels.backends import backends, emulated, interpreted


def check(run, job):
    job.check(result := run(job))
    return result


@backends(interpreted, emulated)
@pytest.mark.parametrize(("dialect", "size"), [("torchvision", 7), ("detectron2", 7), ("torchvision", 14)])
def test_pooling_is_torchvisions_roi_align(run, dialect, size):
    check(run, pooling(dialect, size, counts=[9, 0, 3], rows=9))


@backends(emulated)
@pytest.mark.parametrize("dialect", ["maskrcnn-benchmark", "mmdetection"])
def test_pooling_takes_each_frameworks_level_on_both_sides_of_a_border(run, dialect):
    job = pooling(dialect, 7, [6], rows=6)
    sides = torch.tensor([110.5, 111.5, 112.5, 223.5, 224.5, 447.5])  # with the +1, 111.5 is past the border at 112
    job.inputs[1][0] = sides[:, None] * torch.tensor([0, 0, 1, 1]) + 9
    check(run, job)


@backends(emulated)
@pytest.mark.parametrize("channels_last", [False, True])
def test_pooling_takes_float16_either_layout_and_a_partial_tile_of_channels(run, channels_last):
    check(run, pooling("detectron2", 7, [12], channels=40, dtype=torch.float16, channels_last=channels_last))


@backends(emulated)
@pytest.mark.parametrize("dialect", ["torchvision", "detectron2"])
@pytest.mark.parametrize("image", [(31, 17), (64, 2000)], ids=str)
def test_pooling_holds_on_tiny_maps_and_for_boxes_over_the_border(run, dialect, image):
    job = pooling(dialect, 7, [6], rows=6, image=image)
    job.inputs[1][0, ::2] += torch.tensor([-20.0, -9, 30, 25])
    check(run, job)


@backends(emulated)
def test_pooling_takes_one_feature_map_and_any_size_and_sampling(run):
    job = pooling("torchvision", 9, [6], rows=6)
    spec = job.spec.replace(features=[0], strides=[16], sampling_ratio=3)
    check(run, Job(job.name, spec, (job.inputs[0][2:3], *job.inputs[1:])))


@backends(interpreted, emulated)
def test_detections_match_for_80_classes_with_an_empty_image_between_others(run):
    *_, counts = check(run, selecting([60, 0, 33], num_classes=80))
    assert counts.tolist()[:2] == [100, 0]


@backends(emulated)
@pytest.mark.parametrize(
    "settings",
    [
        {"dialect": "detectron2", "num_classes": 1, "class_agnostic_boxes": True},
        {"dialect": "detectron2", "num_classes": 1203, "score_thresh": 1e-3, "max_detections": 300, "rows": 30},
    ],
    ids=["1-class", "1203-classes"],
)
def test_detections_match_for_any_number_of_classes(run, settings):
    check(run, selecting([30, 0], **settings))


@backends(emulated)
def test_detections_take_probabilities_that_need_not_sum_to_one(run):
    settings = {"dialect": "mmdetection", "takes_probabilities": True, "score_thresh": 0.3, "max_detections": 300}
    assert check(run, selecting([60, 20], num_classes=20, **settings))[3][0] > 60 / 0.3


@backends(emulated)
def test_detections_count_the_extra_pixel_in_decoding_and_in_overlaps(run):
    job = selecting([60], dialect="maskrcnn-benchmark", num_classes=3, max_detections=180)
    job.inputs[0].mul_(0.03)  # boxes of a few pixels, whose overlaps the +1 decides
    check(run, job)


@backends(without=[interpreted])
@pytest.mark.parametrize(
    "job",
    [
        selecting([30], spread=0, rows=30, num_classes=1203, score_thresh=0.0),
        selecting([1100, 1030], rows=1100, num_classes=3, max_detections=1500, dtype=torch.float16),
        selecting([1000], spread=0, rows=1000, num_classes=18, nms_thresh=0.0, max_detections=200),
    ],
    ids=["36090-tied-pairs", "float16", "every-pair-passes"],
)
def test_detections_have_no_capacity(run, job):
    check(run, job)


@backends(emulated)
@pytest.mark.parametrize("threshold", [0.5, 0.7, 1 / 3])
def test_an_iou_that_equals_the_threshold_does_not_suppress(run, threshold):
    """Boxes on a small grid of whole pixels meet these thresholds exactly, or to the last bit."""
    random, rows = torch.Generator().manual_seed(0), 300
    corners, sides = (torch.randint(1, most, (1, rows, 2), generator=random).float() for most in (5, 11))
    inputs = (
        torch.cat([corners, corners + sides], 2),
        torch.tensor([rows]),
        torch.zeros(1, rows, 2),
        torch.zeros(1, rows, 8),
        torch.tensor([[20, 20]]),
    )
    spec = DetectionSpec(dialect="torchvision", num_classes=1, nms_thresh=threshold, max_detections=rows)
    boxes = check(run, Job("select_detections", spec, inputs))[0].cpu()
    assert not boxes.equal(reference.select_detections(spec.replace(nms_thresh=threshold - 1e-7), *inputs)[0])


@backends(emulated)
def test_a_chain_of_boxes_that_each_overlap_the_next_keeps_every_other_one(run):
    rows = 1200
    left = torch.arange(rows, dtype=torch.float32)[None, :, None] * torch.tensor([2.0, 0])
    proposals, zeros = torch.cat([left, left + 8], 2), torch.zeros(1, rows, 8)
    inputs = (proposals, torch.tensor([rows]), zeros[..., :2], zeros, torch.tensor([[9, 3 * rows]]))
    spec = DetectionSpec(dialect="torchvision", num_classes=1, max_detections=rows)
    assert check(run, Job("select_detections", spec, inputs))[3].tolist() == [rows // 2]
