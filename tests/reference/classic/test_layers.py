import numpy as np
import pytest
import torch

from rpnkit.errors import InputError
from rpnkit.reference import LayerSettings, proposal_layer, proposal_target_layer
from rpnkit.reference.classic import layers
from rpnkit.spec.configs.layers import TrainSettings
from support.cases import BUNDLED, read_case, shared, slow
from tests.reference.classic.upstream_style import placed_anchors, read_training_file

TRUTH = np.array([[0, 0, 99, 99, 2]], np.float32)


def settings(**train):
    return LayerSettings.from_dict({"train": train})


def pools(foreground, background):
    """RoIs that overlap TRUTH by 0.9, by 0.3, and ten by nothing. Each one's score is its index."""
    heights = [90] * foreground + [30] * background
    rois = np.array([[0, 0, 0, 99, height - 1] for height in heights] + [[0, 200, 200, 210, 210]] * 10, np.float32)
    return rois, np.arange(len(rois), dtype=np.float32)[:, None]


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone])
@pytest.mark.parametrize("name", ["bundled", "c4", "c4-huge-deltas", *slow("c4-odd-scales")])
def test_proposals_match_upstream(name, convert):
    bundled = next(path for path in BUNDLED if path.name.startswith("tf-faster-rcnn--"))
    case = read_case(bundled if name == "bundled" else shared(f"golden/tf-faster-rcnn--{name}.safetensors"))
    spec, (boxes, scores, counts) = case.spec, case.upstream
    test = {"rpn_pre_nms_top_n": spec.pre_nms_top_n, "rpn_post_nms_top_n": spec.post_nms_top_n}
    given = LayerSettings.from_dict({"test": test | {"rpn_nms_thresh": spec.nms_thresh}})
    for n, count in enumerate(counts):
        logits, deltas = (t[0][n : n + 1].permute(0, 2, 3, 1) for t in (case.objectness, case.deltas))
        heads = convert(torch.cat([(-logits).sigmoid(), logits.sigmoid()], 3)), convert(deltas)
        info, anchors = [*case.image_sizes[n].tolist(), 1.0], convert(placed_anchors(case, 0))
        rois, kept = proposal_layer(*heads, info, b"TEST", [16], anchors, logits.shape[3], given)
        assert type(rois) is type(kept) is type(anchors) and not rois[:, 0].any()
        np.testing.assert_allclose(rois[:, 1:], boxes[n, :count], rtol=0, atol=1e-3)
        np.testing.assert_allclose(kept, scores[n, :count, None], rtol=0, atol=1e-6)


def test_each_phase_has_its_counts_and_zero_is_no_limit():
    corners = np.stack(np.meshgrid(np.arange(60), np.arange(50)), -1).reshape(-1, 2) * 10
    heads = np.random.default_rng(0).random((1, 50, 60, 2)), np.zeros((1, 50, 60, 4))

    def count(key, given=None):
        return len(proposal_layer(*heads, [[500, 600, 1]], key, 10, np.hstack([corners, corners + 5]), 1, given)[0])

    assert (count("TEST"), count("TRAIN")) == (300, 2000)
    assert count("TRAIN", settings(rpn_pre_nms_top_n=0, rpn_post_nms_top_n=-1)) == 3000
    with pytest.raises(InputError, match="cfg_key"):
        count("test")
    with pytest.raises(InputError, match="channels last"):
        proposal_layer(heads[0].transpose(0, 3, 1, 2), heads[1], [500, 600, 1], "TEST", 10, corners, 1)


def test_the_cython_nms_suppresses_at_the_threshold():
    anchors = [[0, 0, 9, 9], [0, 0, 9, 4]]  # decoded, they are 11 x 11 and 11 x 6, and the clip leaves 10 x 10, 10 x 6
    inputs = np.array([0.1, 0.9, 0.2, 0.8]).reshape(1, 1, 2, 2), np.zeros((1, 1, 2, 4)), [10, 10, 1], "TEST", 1, anchors
    for on_gpu, count in ((True, 2), (False, 1)):
        given = LayerSettings.from_config({"USE_GPU_NMS": on_gpu, "TEST": {"RPN_NMS_THRESH": 0.6}})
        assert len(proposal_layer(*inputs, 1, given)[0]) == count


@pytest.mark.parametrize("name", ["default", "use-gt"])
def test_targets_match_upstream_given_its_draw(name, monkeypatch):
    fields, data = read_training_file(shared(f"golden/tf-faster-rcnn--targets-{name}.safetensors"))
    given = settings(**{key: value for key, value in fields.items() if key in TrainSettings.model_fields})
    real = layers.sample_rois

    def upstreams_draw(foreground, background, *rest):
        assert foreground.tolist() == data["fg_candidates"].tolist()
        assert background.tolist() == data["bg_candidates"].tolist()
        return data["sampled"].long().split([len(part) for part in real(foreground, background, *rest)])

    monkeypatch.setattr(layers, "sample_rois", upstreams_draw)
    outputs = proposal_target_layer(data["rois"], data["roi_scores"], data["gt_boxes"], fields["num_classes"], given)
    data["labels"] = data["labels"].float()[:, None]
    names = ("out_rois", "out_scores", "labels", "bbox_targets", "bbox_inside_weights", "bbox_outside_weights")
    for output, key in zip(outputs, names, strict=True):
        torch.testing.assert_close(output, data[key], rtol=0, atol=2e-6 if key == "bbox_targets" else 0)  # last bits


@pytest.mark.parametrize(
    ("sizes", "drawn", "repeats"),
    [
        ((40, 200), (32, 96), (False, False)),
        ((5, 123), (5, 123), (False, False)),  # the background fills in, and is just large enough
        ((40, 95), (32, 96), (False, True)),
        ((128, 0), (128, 0), (False, False)),
        ((40, 0), (128, 0), (True, False)),
        ((0, 128), (0, 128), (False, False)),
        ((0, 40), (0, 128), (False, True)),
    ],
)
def test_only_a_pool_that_is_too_small_is_drawn_with_replacement(sizes, drawn, repeats):
    _, index, labels, *_ = proposal_target_layer(*pools(*sizes), TRUTH, 3, generator=torch.Generator().manual_seed(0))
    assert labels[:, 0].tolist() == [2] * drawn[0] + [0] * drawn[1]
    assert (index < sizes[0]).tolist() == (labels[:, 0] > 0).tolist() and index.max() < sum(sizes)
    assert tuple(len(set(part)) < len(part) for part in np.split(index, [drawn[0]])) == repeats


@pytest.mark.parametrize("background", [40, 6])
def test_draws_are_uniform_and_follow_the_seed(background):
    inputs = *pools(20, background), TRUTH, 3, settings(batch_size=16)

    def draws(seed, count):
        generator = torch.Generator().manual_seed(seed)
        return np.stack([proposal_target_layer(*inputs, generator)[1] for _ in range(count)]).astype(int)

    assert (draws(1, 2) == draws(1, 2)).all() and (draws(1, 2) != draws(2, 2)).any()
    for counts in np.split(np.bincount(draws(0, 500).ravel(), minlength=20 + background), [20]):
        freedom = len(counts) - 1
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < freedom + 4 * np.sqrt(2 * freedom)  # chi-square


def test_normalisation_and_inside_weights_follow_the_settings():
    raw = np.array([0, 5 / 90, 0, np.log(100 / 90)])
    given = settings(bbox_normalize_means=[0, 0.5, 0, 0], bbox_inside_weights=[2, 2, 0, 1])
    *_, targets, inside, outside = proposal_target_layer(*pools(1, 1), TRUTH, 3, given)
    np.testing.assert_allclose(targets[0, 8:], (raw - [0, 0.5, 0, 0]) / [0.1, 0.1, 0.2, 0.2], atol=1e-6)
    assert (inside[0].tolist(), outside[0].tolist()) == ([0] * 8 + [2, 2, 0, 1], [0] * 8 + [1, 1, 0, 1])
    targets = proposal_target_layer(*pools(1, 1), TRUTH, 3, settings(bbox_normalize_targets_precomputed=False))[3]
    np.testing.assert_allclose(targets[0, 8:], raw, atol=1e-6)


def test_an_image_with_no_ground_truth_is_all_background():
    rois, _, *rest = proposal_target_layer(*pools(3, 3), np.zeros((0, 5)), 3)
    assert rois.shape == (128, 5) and not any(output.any() for output in rest)


def test_empty_pools_and_wrong_classes_are_errors():
    with pytest.raises(InputError, match="nothing to sample"):
        proposal_target_layer(*pools(0, 0), TRUTH, 3)
    with pytest.raises(InputError, match="the class 2"):
        proposal_target_layer(*pools(1, 1), TRUTH, 2)


def test_settings_come_from_a_yaml_file_and_are_validated(tmp_path):
    path = tmp_path / "net.yml"
    path.write_text("TRAIN: {BATCH_SIZE: 256, RPN_BATCHSIZE: 64, BG_THRESH_LO: 0.0, BBOX_THRESH: 0.5}")
    assert LayerSettings.from_config(path) == settings(batch_size=256, bg_thresh_lo=0)
    with pytest.raises(InputError, match=r"Did you mean 'TRAIN\.FG_FRACTION'"):
        LayerSettings.from_config({"TRAIN": {"FG_FRACTON": 0.5}})
    with pytest.raises(InputError, match=r"fg_fraction is 2"):
        settings(fg_fraction=2)
