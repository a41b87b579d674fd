"""Only TensorRT on a GPU fills a timing cache, so these stand in a set of letters for one."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from rpnkit.plugins import timing_cache
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.runtime.backends.cuda import Gpu

ROOT = Path(__file__).parents[2]  # not from support.cases, which would import PyTorch in each build


class Cache(set):
    def combine(self, other, ignore_mismatch):
        time.sleep(0.2)  # between reading and writing, so that builds with no lock would lose entries
        self.update(() if ord("!") in other else other)

    def serialize(self):
        return bytes(sorted(self))


class Config:
    """A cache with "?" does not parse, and one with "!" is another GPU's."""

    def create_timing_cache(self, content):
        return None if b"?" in content else Cache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = None if ord("!") in cache else cache
        return self.cache is not None


BUILD = """
import sys
from pathlib import Path
import polygraphy.util
from tests.plugins.test_timing_cache import Config, timing_cache
cache = timing_cache.attach(config := Config(), path := Path(sys.argv[1]))
print(flush=True)
cache.add(ord(input()))
timing_cache.store(config, cache, path)
"""


def test_two_builds_at_once_both_leave_their_timings(tmp_path):
    (path := tmp_path / "cache").write_bytes(b"a")
    command, pipes = [sys.executable, "-c", BUILD, path], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as first, subprocess.Popen(command, cwd=ROOT, **pipes) as second:
        for build in (first, second):
            build.stdout.readline()
        for build, timing in ((first, b"b\n"), (second, b"c\n")):
            build.stdin.write(timing)
            build.stdin.flush()
    assert path.read_bytes() == b"abc"


@pytest.mark.parametrize("content", [b"a?", b"a!"])
def test_a_damaged_or_foreign_cache_starts_afresh(tmp_path, content):
    (path := tmp_path / "cache").write_bytes(content)
    cache = timing_cache.attach(config := Config(), path)
    config.cache.add(ord("b"))
    timing_cache.store(config, cache, path)
    assert path.read_bytes() == b"b"


def test_each_tensorrt_and_gpu_has_a_cache_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = Toolkit("tensorrt", "10.9.0", Gpu("NVIDIA L4/8G", 89, 12040))
    assert timing_cache.default_path(found) == tmp_path / "rpnkit/TensorRT-10.9.0-NVIDIA-L4-8G.timing"
