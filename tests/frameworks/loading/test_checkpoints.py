import pickle
import re
from argparse import Namespace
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


SAVERS = {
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


@pytest.mark.parametrize("form", ["bare", "before zip files", "pickle", "in an array"])
def test_pickled_code_is_refused_and_never_runs(form, tmp_path):
    code, path = Code(tmp_path / "ran"), tmp_path / "best.pth"
    content = {"model": tiny().state_dict(), "note": code}
    if form in SAVERS:
        SAVERS[form](content, path)
    else:
        path.write_bytes(pickle.dumps({"model": {"w": code if form == "pickle" else np.array([code])}}))
    with pytest.raises(InputError, match=r"best.pth holds a pickled \S*open, and loading that could run code"):
        read_checkpoint(path)
    assert not code.path.exists()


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
        (pickle.dumps({"net": {"w": np.ones(1)}, "epoch": 3}), "Its keys are net, epoch"),
        (pickle.dumps({"model": None}), "'model' is a NoneType"),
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
