"""What a checkpoint says about the settings of `torchvision:NAME`."""

import re
import shlex
from argparse import Namespace
from pathlib import Path
from urllib.error import URLError

import pytest
import torch
from torchvision.models import get_model, get_model_weights
from torchvision.ops import FrozenBatchNorm2d

from rpnkit.errors import InputError, RequirementError
from rpnkit.frameworks import load_source
from rpnkit.frameworks.loading.checkpoints import Checkpoint, read_checkpoint
from rpnkit.frameworks.torchvision.stated import require_as_stated

RESNET, MOBILE = "fasterrcnn_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_320_fpn"
ASSUMED = {
    "min_size": 800,
    "image_mean": [0.485, 0.456, 0.406],
    "norm_eps": 1e-5,
    "fixed_size": None,
    "anchor_sizes": ((32,), (64,)),
    "aspect_ratios": ((0.5, 1.0, 2.0),) * 2,
    "box_score_thresh": 0.05,
}


class Node:
    """As omegaconf pickles its configs."""

    def __init__(self, value):
        if isinstance(value, dict):
            self._content = {key: Node(item) for key, item in value.items()}
        elif isinstance(value, list):
            self._content = [Node(item) for item in value]
        else:
            self._val = value


def saved_with(extras, path):
    torch.save({"model": {"w": torch.ones(1)}, **extras}, path)
    return read_checkpoint(path)


@pytest.mark.parametrize(
    ("extras", "option"),
    [
        ({"args": Namespace(score_thresh=0.3)}, "--set box_score_thresh=0.3."),
        ({"args": Namespace(weights="FasterRCNN_ResNet50_FPN_Weights.COCO_V1")}, "--set norm_eps=0."),
        ({"hparams": {"min_size": (480, 640)}}, "--set min_size=640."),
        ({"hparams": {"fixed_size": (64, 96)}}, "--set 'fixed_size=[64,96]'."),
        ({"cfg": Node({"model": {"anchor_sizes": [[8], [16]]}})}, "--set 'anchor_sizes=[[8],[16]]'."),
        ({"cfg": Node({"model": {"anchor_sizes": [8, 16]}})}, "--set 'anchor_sizes=[[8],[16]]'."),
    ],
)
def test_a_stated_setting_is_found_however_it_is_saved(extras, option, tmp_path):
    with pytest.raises(InputError, match=re.escape(option)):
        require_as_stated(RESNET, saved_with(extras, tmp_path / "last.ckpt"), ASSUMED)


def test_settings_that_agree_or_say_nothing_stop_nothing(tmp_path):
    stated = {"min_size": [640, 800], "anchor_sizes": [32, 64], "aspect_ratios": [0.5, 1, 2], "fixed_size": None}
    stated |= {"image_mean": torch.tensor(ASSUMED["image_mean"]), "weights": "last.pth", "lr": 0.1}
    require_as_stated(RESNET, saved_with({"hparams": stated}, tmp_path / "last.ckpt"), ASSUMED)


def test_a_checkpoint_that_states_other_settings_stops_until_they_are_set(tmp_path):
    state = get_model(MOBILE, weights_backbone=None, num_classes=2).state_dict()
    torch.save({"state_dict": state, "hyper_parameters": {"min_size": 224, "max_size": 640}}, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=r"hyper_parameters.min_size gives min_size 224, where 320 would") as caught:
        load_source(f"torchvision:{MOBILE}", tmp_path / "last.ckpt")
    (option,) = shlex.split(re.search(r"add --set (.*?)\. If", str(caught.value))[1])
    spec = load_source(f"torchvision:{MOBILE}", tmp_path / "last.ckpt", dict([option.split("=")])).spec
    assert spec.preprocess.min_size == 224 and "min_size" not in spec.assumed


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Where torchvision keeps its download. Nothing can be fetched."""

    def offline(*arguments, **options):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return tmp_path / "hub/checkpoints" / Path(get_model_weights(RESNET).DEFAULT.url).name


def test_a_failed_download_says_where_the_file_belongs(cache):
    with pytest.raises(RequirementError, match=f"could not download.*{re.escape(str(cache))}"):
        load_source(f"torchvision:{RESNET}", "DEFAULT")


def test_a_model_that_was_fine_tuned_from_the_cached_coco_weights_needs_their_eps(cache):
    name, (first, other) = "roi_heads.box_head.fc7.weight", torch.randn(2, 64, 64, generator=torch.Generator())
    torch.save({name: first}, cache)
    require_as_stated(RESNET, Checkpoint("unrelated.pth", {name: other}), ASSUMED)
    with pytest.raises(InputError, match=r"its descent from \w+.COCO_V1 gives norm_eps 0.*--set norm_eps=0"):
        require_as_stated(RESNET, Checkpoint("tuned.pth", {name: first + other / 2}), ASSUMED)


@pytest.mark.slow
def test_torchvisions_own_weights_get_its_own_eps_and_class_names(cache, tmp_path, monkeypatch):
    def eps_of(model):
        return {module.eps for module in model.modules() if isinstance(module, FrozenBatchNorm2d)}

    state = get_model(RESNET, weights_backbone=None).state_dict()
    torch.save({name: tensor for name, tensor in state.items() if "num_batches" not in name}, cache)
    source = load_source(f"torchvision:{RESNET}", "DEFAULT")
    assert eps_of(source.detector) == eps_of(get_model(RESNET, weights="DEFAULT")) == {0}
    assert (source.spec.class_names[0], source.spec.assumed, source.spec.checkpoint.name) == ("person", {}, cache.name)

    renamed = cache.rename(tmp_path / "coco.pth")
    assert eps_of(load_source(f"torchvision:{RESNET}", renamed).detector) == {1e-5}
    monkeypatch.setattr(Checkpoint, "sha256", cache.stem[-8:].ljust(64, "0"))  # as the published file's
    assert eps_of(load_source(f"torchvision:{RESNET}", renamed).detector) == {0}
