import pytest

from rpnkit.errors import InputError
from rpnkit.files import atomic_output, refuse_overwriting


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure):
    (target := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(failure), atomic_output(target) as scratch:
        scratch.write_text("half")
        raise failure
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.onnx", "old")]


def test_an_input_is_protected_under_another_name(tmp_path):
    (source := tmp_path / "spec.json").write_text("{}")
    (tmp_path / "link.onnx").symlink_to(source)
    with pytest.raises(InputError, match="would overwrite the input"):
        refuse_overwriting([tmp_path / "link.onnx"], [source])
