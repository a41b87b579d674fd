import pytest

from rpnkit.errors import InputError
from rpnkit.runtime.formats import onnx_file


@pytest.mark.parametrize("read", [onnx_file.screen, onnx_file.read_proto])
def test_a_file_over_2_gib_is_called_too_large_and_not_truncated(read, tmp_path):
    with (path := tmp_path / "large.onnx").open("wb") as file:
        file.truncate(2**31)  # sparse
    with pytest.raises(InputError, match="holds at most 2 GiB") as refusal:
        read(path)
    assert "truncated" not in str(refusal.value)
