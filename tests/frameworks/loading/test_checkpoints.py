import pickle
import re
import typing
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rpnkit.errors import InputError
from rpnkit.frameworks.loading.checkpoints import read_checkpoint
from support.tiny import tiny


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def save_zoo(state, path, protocol=2):
    weights = {name: tensor.numpy() for name, tensor in state.items()}
    path.write_bytes(pickle.dumps({"model": weights, "__author__": "Zoë"}, protocol))


def save_training_run(state, path):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [16, 22])
    arguments = Namespace(lr=0.02, output_dir=Path("runs"), device=torch.device("cpu"), steps=[16, 22])
    extras = {"args": arguments, "epoch": np.int64(3), "best": np.float64(0.4), "history": np.arange(3.0)}
    torch.save({"model": state, "optimizer": optimizer.state_dict(), "schedule": schedule.state_dict(), **extras}, path)


class Config(dict):
    """As Lightning's and mmengine's."""


class Node:
    """As omegaconf's, which know their parents."""

    def __init__(self, parent=None):
        self._parent, self._metadata = parent, defaultdict(dict, kind=typing.Any)
        self._content = [] if parent else [Node(self)]


def save_lightning(state, path):
    weights = prefixed("detector.", state) | {"class_weights": torch.ones(4), "metric.total": torch.zeros(1)}
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"betas": Node()}]}
    extras = {"hyper_parameters": Config(cfg=Node()), "optimizer_states": [optimizer], "seen": {1}, "log": np.zeros(0)}
    torch.save({"state_dict": weights, **extras}, path)


def save_averaged(state, path):
    model = tiny()
    model.load_state_dict(state)
    torch.save(torch.optim.swa_utils.AveragedModel(model).state_dict(), path)


SAVERS = {
    "lightning": save_lightning,
    "averaged": save_averaged,
    "under any key": lambda state, path: torch.save(Config(run={"net": state}), path),
    "one more buffer": lambda state, path: torch.save(state | {"steps_seen": torch.ones(1)}, path),
    "a score not yet known": lambda state, path: torch.save(state | {"best": torch.tensor(torch.nan)}, path),
    "pickled tensors": lambda state, path: path.write_bytes(pickle.dumps(state)),
    "compiled backbone": lambda state, path: torch.save(
        {name.replace("backbone.", "backbone._orig_mod."): tensor for name, tensor in state.items()}, path
    ),
    "parameters": lambda state, path: torch.save({k: torch.nn.Parameter(v, False) for k, v in state.items()}, path),
    "bare": torch.save,
    "under model": lambda state, path: torch.save({"model": state}, path),
    "under state_dict": lambda state, path: torch.save(
        {"model": "rcnn", "state_dict": prefixed("model.", state)}, path
    ),
    "under model_state_dict": lambda state, path: torch.save({"model_state_dict": state, "loss": torch.ones(1)}, path),
    "parallel and compiled": lambda state, path: torch.save(prefixed("module._orig_mod.", state), path),
    "before zip files": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "training run": save_training_run,
    "safetensors": save_file,
    "zoo": save_zoo,
    "zoo, newest protocol": lambda state, path: save_zoo(state, path, pickle.HIGHEST_PROTOCOL),
}


@pytest.mark.parametrize("form", SAVERS)
def test_every_form_gives_the_same_weights_whatever_its_name(form, tmp_path):
    state, model = tiny(seed=1).state_dict(), tiny()
    SAVERS[form](state, tmp_path / "best modèle.pth")
    checkpoint = read_checkpoint(tmp_path / "best modèle.pth")
    checkpoint.load_into(model)
    assert checkpoint.num_labels() == 4
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_pickle_from_python_2_is_read_as_latin_1(tmp_path):
    """There an array's bytes were a str. The rest is what NumPy 1 wrote for one float32."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01\x85cnumpy\ndtype\n"
        b"U\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x04\x00\x00\xc0\xbftb"
    )
    (tmp_path / "old.pkl").write_bytes(b"\x80\x02}U\x05model}U\x01w" + array + b"ss.")
    assert read_checkpoint(tmp_path / "old.pkl").tensors["w"].tolist() == [-1.5]


class Code:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("form", ["bare", "before zip files", "pickle"])
def test_pickled_code_beside_the_weights_is_skipped_and_never_runs(form, tmp_path):
    code, path = Code(tmp_path / "ran"), tmp_path / "best.pth"
    content = {"model": {"w": np.ones(2)}, "note": code, "notes": np.array([code])}
    SAVERS.get(form, lambda content, path: path.write_bytes(pickle.dumps(content)))(content, path)
    assert read_checkpoint(path).tensors["w"].tolist() == [1, 1]
    assert not code.path.exists()


def test_pickled_code_in_place_of_the_weights_is_named_and_never_runs(tmp_path):
    code, path = Code(tmp_path / "ran"), tmp_path / "best.pth"
    torch.save({"model": code}, path)
    with pytest.raises(InputError, match=r"best.pth holds a pickled \S*open, and loading that could run code"):
        read_checkpoint(path)
    assert not code.path.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_program_is_not_loaded(tmp_path):
    torch.jit._script.script(torch.nn.Linear(1, 1)).save(tmp_path / "best.pt")  # public before torch 2.16
    with pytest.raises(InputError, match="is a TorchScript program"):
        read_checkpoint(tmp_path / "best.pt")


@pytest.mark.parametrize(
    ("wrap", "default", "asked"),
    [
        (lambda plain, ema: {"model_ema": prefixed("module.", ema), "model": plain}, "model", "model_ema"),
        (lambda plain, ema: {"state_dict": prefixed("ema.", ema) | prefixed("net.", plain)}, "state_dict.net", "ema"),
        (lambda plain, ema: plain | prefixed("ema.", ema), "top", "ema"),
        (lambda plain, ema: {"EMAModel": ema, "modelEMA": dict(ema), "schema": plain}, "schema", "modelEMA"),
    ],
)
def test_of_several_sets_the_plain_one_is_taken_unless_another_is_asked_for(wrap, default, asked, tmp_path):
    plain, ema, path = tiny().state_dict(), tiny(seed=1).state_dict(), tmp_path / "both.pth"
    torch.save(wrap(plain, ema), path)
    for wanted in ((), plain.keys()):
        assert read_checkpoint(path, None, wanted).key == default
        for key, state in ((None, plain), (asked, ema)):
            torch.testing.assert_close(read_checkpoint(path, key, wanted).tensors, state, rtol=0, atol=0)
    with pytest.raises(InputError, match=f"Unknown --weights-key 'best'. Choose from: .*{asked}"):
        read_checkpoint(path, "best")


def test_an_average_gets_the_models_buffers_but_no_other_weight(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4))

    plain = build().state_dict() | {"1.running_mean": torch.rand(4), "criterion.weight": torch.ones(3)}
    model, path = build(), tmp_path / "both.pth"
    ema = {name: torch.rand_like(weight) for name, weight in model.named_parameters()}
    torch.save({"model": plain, "ema": ema}, path)
    read_checkpoint(path, "ema", ema).load_into(model)
    expected = {name: (plain | ema)[name] for name in model.state_dict()}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)

    torch.save({"model": plain, "ema": {name: ema[name] for name in ema if name != "0.bias"}}, path)
    with pytest.raises(InputError, match=r"1 key\(s\) missing: 0\.bias"):
        read_checkpoint(path, "ema", ema).load_into(model)


def test_a_whole_pickled_model_is_refused_with_the_way_to_save_it(tmp_path):
    torch.save(tiny(), tmp_path / "whole.pth")
    with pytest.raises(InputError, match=r"pickled torchvision.*FasterRCNN.*torch.save\(model.state_dict\(\)"):
        read_checkpoint(tmp_path / "whole.pth")


@pytest.mark.parametrize("form", ["bare", "before zip files", "safetensors", "zoo"])
def test_a_truncated_file_is_named(form, tmp_path):
    path = tmp_path / "cut.pth"
    SAVERS[form](tiny().state_dict(), path)
    content = path.read_bytes()
    for size in [*range(0, 400, 7), len(content) // 2, len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"cut.pth is truncated, or is not a checkpoint"):
            read_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><title>Sign in</title>", "is not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (pickle.dumps([1, 2]), "holds a list, not a state dict"),
        (pickle.dumps({"net": {}, "epoch": 3}), "holds no weights. Its keys are net, epoch"),
        (pickle.dumps({"conv1.weight": np.ones(1)}), "not the checkpoint of a whole Faster or Mask R-CNN"),
    ],
)
def test_a_file_of_another_kind_is_explained(content, cause, tmp_path):
    (tmp_path / "file.pth").write_bytes(content)
    with pytest.raises(InputError, match=re.escape(cause)):
        read_checkpoint(tmp_path / "file.pth").num_labels()


def test_keys_that_do_not_fit_are_named(tmp_path):
    state = tiny(masks=True).state_dict()
    del state["backbone.0.bias"]
    torch.save(state | {"backbone.3.bias": torch.zeros(9)}, tmp_path / "other.pth")
    with pytest.raises(InputError) as caught:
        read_checkpoint(tmp_path / "other.pth").load_into(tiny())
    for part in ("backbone.3.bias is [9] but must be [8]", "missing: backbone.0.bias.", "for: roi_heads.mask_head"):
        assert part in str(caught.value)


def test_the_weights_of_a_diverged_run_are_refused(tmp_path):
    state = tiny().state_dict()
    state["rpn.head.bbox_pred.bias"][3] = torch.nan
    torch.save(state, tmp_path / "last.pth")
    with pytest.raises(InputError, match=r"NaN.*rpn.head.bbox_pred.bias"):
        read_checkpoint(tmp_path / "last.pth").load_into(tiny())


def test_the_names_of_older_torchvision_releases_load(tmp_path):
    state, model = tiny(seed=1).state_dict(), tiny()
    torch.save({name.replace("conv.0.0", "conv"): tensor for name, tensor in state.items()}, tmp_path / "old.pth")
    read_checkpoint(tmp_path / "old.pth").load_into(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
