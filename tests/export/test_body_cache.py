from functools import partial

import pytest
import torch

from rpnkit.export import body_cache
from rpnkit.export.rows import PadRows, pack_rows
from rpnkit.export.suppression import MergeLevels
from support.cases import small_spec


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "rpnkit/bodies"


def test_each_setting_input_and_body_has_a_key_of_its_own():
    bodies = [MergeLevels(small_spec()), MergeLevels(small_spec(nms_thresh=0.60001)), PadRows(5), PadRows(6), pack_rows]
    keys = [body_cache.key_of(body, [(dtype, [None])]) for body in bodies for dtype in (torch.float32, torch.float16)]
    assert None not in keys and len(set(keys)) == len(keys)
    assert body_cache.key_of(MergeLevels(small_spec()), [(torch.float32, [None])]) == keys[0]


@pytest.mark.parametrize("body", [lambda rows: rows, partial(pack_rows), torch.nn.ReLU()])
def test_a_body_that_may_hide_state_is_never_cached(body):
    assert body_cache.key_of(body, []) is None


def test_a_damaged_entry_is_not_used(folder):
    body_cache.store("key", b"a graph")
    assert body_cache.load("key") == b"a graph"
    (folder / "key").write_bytes((folder / "key").read_bytes()[:-1] + b"H")
    assert body_cache.load("key") is None


def test_a_cache_that_cannot_be_written_stops_nothing(folder):
    folder.parent.write_text("a file in the folder's place")
    body_cache.store("key", b"a graph")
    assert body_cache.load("key") is None
