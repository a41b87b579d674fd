import copy
import io

import pytest
import torch
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import rpnkit
from rpnkit.errors import InputError
from rpnkit.frameworks.acceleration import inference as accelerated
from rpnkit.frameworks.acceleration.kernel_backend import KERNELS
from support import seeded
from support.comparing import assert_match
from support.tiny import as_image, backbone, from_torchvision, noise, predict, tiny

IMAGES = [as_image(noise()), as_image(noise(90, 64, seed=1))]


@torch.no_grad()
def assert_same_outputs(fast, model, images=IMAGES):
    """Keys, order, types and shapes too. Pooling sums in another order, which the tolerance allows for."""
    ours, theirs = fast(images), model(images)
    assert [list(result) for result in ours] == [list(result) for result in theirs]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    return ours


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("masks", [False, True])
def test_the_outputs_are_torchvisions(masks, layout):
    model = tiny(masks).to(memory_format=layout)
    assert all(len(result["boxes"]) == 12 for result in assert_same_outputs(rpnkit.accelerate(model), model))


def test_a_pyramid_finds_the_same_in_a_batch_of_mixed_sizes():
    model, images = seeded.mask_rcnn(), [as_image(photo) for photo in seeded.photos(4)]
    with torch.no_grad():
        ours, theirs = ([from_torchvision(r) for r in one(images)] for one in (rpnkit.accelerate(model), model))
    assert_match(ours, theirs, least=1, pixels=0.01, score=1e-4)


@pytest.mark.parametrize("options", [{"box_score_thresh": 1.0}, {"rpn_score_thresh": 0.9999999}])
def test_finding_nothing_gives_torchvisions_empty_tensors(options):
    model = tiny(masks=True, **options)
    assert not any(len(result["boxes"]) for result in assert_same_outputs(rpnkit.accelerate(model), model))


def test_the_weights_are_shared_and_the_rest_is_not():
    model = tiny(masks=True)
    before, kinds = predict(model, [noise()]), [type(module) for module in model.modules()]
    fast = rpnkit.accelerate(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    fast.roi_heads.detections_per_img = 5
    assert len(fast(IMAGES)[0]["boxes"]) == 5
    fast.train()
    assert not any(module.training for module in model.modules())
    assert kinds == [type(module) for module in model.modules()]
    assert_match(predict(model, [noise()]), before, 1, 0, 0, 1)


def test_weights_loaded_or_cast_later_reach_both():
    model = tiny()
    fast = rpnkit.accelerate(model)
    model.load_state_dict(tiny(seed=1).state_dict())
    assert_same_outputs(fast, tiny(seed=1))
    model.double()
    assert {t.dtype for t in fast.state_dict().values()} == {torch.float64, torch.int64}


def test_training_is_torchvisions_own_and_eval_is_fast_again(monkeypatch):
    model = tiny().train()
    untouched, fast = copy.deepcopy(model), rpnkit.accelerate(model)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    targets = [{"boxes": torch.tensor([[5.0, 8, 40, 50]]), "labels": torch.tensor([2])}] * 2
    losses = []
    for one in (fast, untouched):
        torch.manual_seed(0)
        losses.append(one(IMAGES, targets))
        sum(losses[-1].values()).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, untouched)))
    monkeypatch.setattr(fast.rpn, "_call_impl", None)  # so that calling torchvision's RPN would fail
    assert_same_outputs(fast.eval(), untouched.eval())


@pytest.mark.parametrize("how", ["autocast", "cast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_the_outputs_are_float32_and_near_the_exact_ones(dtype, how):
    model = tiny(masks=True)
    exact = predict(model, [noise()])
    half, image = (model, IMAGES[0]) if how == "autocast" else (model.to(dtype), IMAGES[0].to(dtype))
    with torch.autocast("cpu", dtype, enabled=how == "autocast"):
        (result,) = rpnkit.accelerate(half)([image])
    assert {result[key].dtype for key in ("boxes", "scores", "masks")} == {torch.float32}
    assert_match([from_torchvision(result)], exact, least=0.7, pixels=0.5, score=0.02, mask_iou=0.8)


def test_it_runs_in_inference_mode_and_survives_copying_and_saving():
    model, file = tiny(masks=True), io.BytesIO()
    fast = rpnkit.accelerate(model)
    with torch.inference_mode():
        assert_same_outputs(fast, model)
    torch.save(fast, file)
    for other in (
        copy.deepcopy(fast),
        rpnkit.accelerate(fast),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_same_outputs(other, model)


class InLists(nn.Module):
    """Reaches its layers through a plain list and a bound method."""

    out_channels = 8

    def __init__(self):
        super().__init__()
        self.layers = backbone()
        self.listed, self.run = [("all", self.layers)], self._run

    def _run(self, images):
        return self.listed[0][1](images)

    def forward(self, images):
        return self.run(images)


def extracted():
    network = create_feature_extractor(backbone(), {"3": "0"})
    network.out_channels = 8
    return network


def parametrized():
    network = backbone()
    nn.utils.parametrizations.weight_norm(network[0])
    return network


@pytest.mark.parametrize("make_backbone", [InLists, extracted, parametrized])
def test_any_backbone_follows_the_new_models_mode_alone(make_backbone):
    model = tiny(make_backbone=make_backbone).train()
    assert_same_outputs(rpnkit.accelerate(model).eval(), tiny(make_backbone=make_backbone))
    assert all(module.training for module in model.modules())


def test_the_kernels_give_the_same_outputs(monkeypatch):
    """The path that CUDA tensors take, with the kernels interpreted where there is no GPU."""
    model = tiny(masks=True, rpn_pre_nms_top_n_test=60, rpn_post_nms_top_n_test=10, box_score_thresh=0.3)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert accelerated.backend_for(torch.device("cuda")) is KERNELS
    monkeypatch.setattr(accelerated, "backend_for", lambda _: KERNELS)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = assert_same_outputs(rpnkit.accelerate(model.to(device)), model, [t.to(device) for t in IMAGES])
    assert 0 < min(len(result["boxes"]) for result in results) < 12  # so there were padded rows


def test_what_is_no_detector_is_named():
    with pytest.raises(InputError, match="its attribute 'module'"):
        rpnkit.accelerate(nn.DataParallel(tiny()))
    with pytest.raises(InputError, match="Sequential is not a Faster or Mask R-CNN"):
        rpnkit.accelerate(backbone())
