import pytest

from rpnkit.errors import InputError
from rpnkit.files import atomic_output, refuse_overwriting, write_file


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


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_file_that_is_written_over_keeps_its_mode_and_is_never_more_open(tmp_path, mode):
    (target := tmp_path / "model.onnx").write_text("old")
    target.chmod(mode)
    with atomic_output(target) as scratch:
        scratch.write_text("new")
        assert not scratch.stat().st_mode & 0o077
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", mode)


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_file(tmp_path / "new", "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
