import io
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import find_data, read_sample
from rpnkit.spec import ModelSpec, standard_steps
from support.cases import hard_case, small_spec

SPEC = ModelSpec.of_postprocessor(small_spec())
# Whole eighths, which every float type holds exactly.
FEEDS = {
    name: array if name == "image_sizes" else (array * 8).round() / 8
    for name, array in hard_case(small_spec(), "plain", batch=1).feeds.items()
}


def heads(change, names=("objectness", "deltas")):
    return {name: change(array) if name.startswith(names) else array for name, array in FEEDS.items()}


def read(path, spec=SPEC):
    (file,) = find_data([path], spec)
    return read_sample(file, spec).inputs


def assert_plain(inputs):
    assert list(inputs) == list(FEEDS)
    for name, array in FEEDS.items():
        np.testing.assert_array_equal(inputs[name], array, strict=True)


AS_SAVED = {
    "float16": heads(np.float16),
    "float64": heads(np.float64),
    "big-endian": heads(lambda a: a.astype(">f4")),
    "Fortran order": heads(np.asfortranarray),
    "no batch axis": {name: array[0] for name, array in FEEDS.items()},
    "int64 sizes": heads(np.int64, "image_sizes"),
    "float sizes": heads(np.float32, "image_sizes"),
    "other keys, in another order": {"notes": np.array([{}]), **dict(reversed(FEEDS.items()))},
}


@pytest.mark.parametrize("form", AS_SAVED)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_heads_as_numpy_users_save_them_read_the_same(tmp_path, form, save):
    save(tmp_path / "a.npz", **AS_SAVED[form])
    assert_plain(read(tmp_path / "a.npz"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_heads_as_pytorch_users_save_them_read_the_same(tmp_path, dtype):
    tensors = {name: torch.tensor(a).to(torch.int64 if name == "image_sizes" else dtype) for name, a in FEEDS.items()}
    safetensors.torch.save_file(tensors, tmp_path / "Café 1.SAFETENSORS")
    assert_plain(read(tmp_path))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (heads(lambda a: a.transpose(0, 2, 3, 1)), "channels-last"),
        (heads(lambda a: a[0].transpose(1, 2, 0)), "channels-last"),
        (heads(lambda a: 1 / (1 + np.exp(-a)), "objectness"), "look like probabilities"),
        (heads(lambda a: np.tile(a, (1, 2, 1, 1)), "objectness"), "foreground minus background"),
        (heads(np.int8, "deltas"), "deltas_0 is int8"),
        (heads(lambda a: a[:, ::-1], "image_sizes"), "height, then its width"),
        (heads(lambda a: a + 0.5, "image_sizes"), "whole heights and widths"),
        (heads(lambda a: a * 0, "image_sizes"), "whole heights and widths"),
        (heads(lambda a: a.astype(str), "image_sizes"), "whole heights and widths"),
        (heads(lambda a: a[:0]), "objectness_0 has shape"),
        (heads(lambda a: np.array([{}]), "deltas_1"), "no plain arrays"),
        (FEEDS | {"objectness_3": FEEDS["objectness_2"]}, "only 3 level"),
        (FEEDS | {"padded_size": np.array([95, 125])}, "Pad the images to a multiple of 8"),
        ({name.replace("deltas_1", "delta_1"): a for name, a in FEEDS.items()}, "'deltas_1' is missing.*delta_1"),
    ],
)
def test_wrong_heads_are_named_with_their_file(tmp_path, tensors, words):
    np.savez(tmp_path / "a.npz", **tensors)
    with pytest.raises(InputError, match=rf"a\.npz.*{words}"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_named(tmp_path, name, share):
    np.savez_compressed(tmp_path / "a.npz", **FEEDS)
    save_file(FEEDS, tmp_path / "a.safetensors")
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        read(tmp_path / name)


def test_a_size_past_the_limit_is_refused_before_anything_is_read(tmp_path):
    np.savez(tmp_path / "a.npz", **{name: array for name, array in FEEDS.items() if name != "deltas_0"})
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1, 12, 1 << 30, 9)})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("deltas_0.npy", header.getvalue())
    with pytest.raises(InputError, match="The limit is"):
        read(tmp_path / "a.npz")


def test_folders_are_searched_and_files_of_one_name_are_told_apart(tmp_path):
    for name in ("a/x.npz", "b/x.npz", "a/._x.npz", "a/.cache/y.npz", "a/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [file.name for file in find_data([tmp_path, tmp_path / "a/x.npz"], SPEC)] == ["a/x.npz", "b/x.npz"]
    assert len({file.name for file in find_data([tmp_path / "a", tmp_path / "b"], SPEC)}) == 2
    with pytest.raises(InputError, match="not photos"):
        find_data([tmp_path / "a/notes.txt"], SPEC)


def test_channels_last_images_are_refused_before_a_reference_sees_them(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.zeros((64, 96, 3)), image_sizes=[64, 96])
    with pytest.raises(InputError, match="channels-last"):
        read(tmp_path / "a.npz", ModelSpec(steps=standard_steps(small_spec())))
