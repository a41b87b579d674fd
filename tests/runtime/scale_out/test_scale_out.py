import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from ipaddress import ip_address

import pytest

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime import load
from rpnkit.runtime.jobs import pipeline
from rpnkit.runtime.photos import find_photos
from rpnkit.runtime.scale_out.job import _Job, _Worker
from rpnkit.runtime.scale_out.locations import list_photos, resolve
from rpnkit.runtime.scale_out.shards import ShardFolder
from support import seeded
from support.cases import ROOT
from support.models import exported_seeded
from tests.cli.running import rpnkit, rpnkit_process
from tests.runtime.specs import keypoint_spec, toy_detector

OPTIONS = {"--min-score": 0.5, "--draw": None}

# Ray is started in a process of its own, so that all of that process's children are Ray's.
KILLING_JOB = """
import json, sys
import ray  # it carries its own psutil
import psutil
from rpnkit.runtime.scale_out.job import run_on_ray

def kill_a_worker(finished, total):
    if finished == 2:
        family = psutil.Process().children(recursive=True)
        family = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
        workers = [process for process in family if "(_Worker)" in " ".join(process.cmdline())]
        sockets = [s for process in [psutil.Process(), *family] for s in process.net_connections("inet")]
        hosts = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        hosts |= {s.raddr.ip for s in sockets if s.raddr}
        dashboards = [process.pid for process in family if any("dashboard.py" in word for word in process.cmdline())]
        workers[0].kill()
        print(json.dumps({"workers": len(workers), "hosts": list(hosts), "dashboards": dashboards}))

run_on_ray(sys.argv[1], [sys.argv[2]], sys.argv[3], workers=2, device="cpu", progress=kill_a_worker)
"""


def files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())


def test_uris_list_the_photos_that_paths_do(tmp_path):
    files(tmp_path, "b.JPG", "a/1.png", "a b/1.png", ".cache/2.png", "._b.JPG", "notes.txt")
    names = [photo.name for photo in find_photos([tmp_path])]
    assert [photo.name for photo in list_photos([str(tmp_path)])] == names
    photos = list_photos([tmp_path.as_uri(), (tmp_path / "b.JPG").as_uri()])
    assert [(photo.name, photo.fetch().content.decode()) for photo in photos] == list(zip(names, names, strict=True))
    assert [photo.image_id for photo in photos] == names  # two of them have the stem 1


@pytest.fixture
def started(tmp_path):
    """A folder in which shard 0 is finished, and shard 1 too but for a bad photo."""
    files(tmp_path, *(f"photos/{number:03}.jpg" for number in range(200)))
    photos, folder = list_photos([str(tmp_path / "photos")]), ShardFolder(*resolve(str(tmp_path / "out")))
    shards = folder.start("model", photos, OPTIONS)
    assert [photo for shard in shards for photo in shard] == photos
    for index, errors in enumerate([[], ["a bad photo"]]):
        folder.finish(index, b"[]", errors, [photo.fetch().digest() for photo in shards[index]])
    return folder, photos


def test_a_folder_resumes_only_its_own_job(started, tmp_path):
    folder, photos = started
    folder.start("model", photos, OPTIONS)
    assert folder.unfinished(3) == [2] and folder.errors() == ["a bad photo"]
    for job, message in (
        (("other", photos, OPTIONS), "another model"),
        (("model", photos[1:], OPTIONS), "other photos"),
        (("model", photos, OPTIONS | {"--min-score": None}), "a run with --min-score 0.5"),
        (("model", photos, OPTIONS | {"--draw": "drawn"}), "a run with no --draw"),
    ):
        with pytest.raises(InputError, match=message):
            folder.start(*job)
    files(tmp_path, "used/part-000000.json")
    for name, message in (("used", "unknown job"), ("photos/000.jpg", "is a file")):
        with pytest.raises(InputError, match=message):
            ShardFolder(*resolve(str(tmp_path / name))).start("model", photos, OPTIONS)


def test_another_photo_of_the_same_name_size_and_date_is_noticed(started, tmp_path):
    folder, photos = started
    before = (changed := tmp_path / "photos/002.jpg").stat()
    changed.write_bytes(changed.read_bytes().upper())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=r"other photos with the same names.*part-000000\.json"):
        folder.start("model", photos, OPTIONS)
    assert folder.unfinished(3) == [2]
    (tmp_path / "out/part-000000.json").unlink()
    folder.start("model", photos, OPTIONS)


def test_a_shard_is_redone_once_its_bad_photo_is_mended(started, tmp_path):
    folder, photos = started
    (tmp_path / "photos/003.jpg").write_bytes(b"mended")
    folder.start("model", photos, OPTIONS)
    assert folder.unfinished(3) == [1, 2]
    folder.finish(1, b"[]", [], [])
    assert folder.errors() == []


def test_a_folder_of_format_1_is_left_whole_and_not_resumed(started, tmp_path):
    folder, photos = started
    record = json.loads((tmp_path / "out/_job").read_text())
    del record["options"]
    (tmp_path / "out/_job").write_text(json.dumps(record | {"format_version": 1}))
    with pytest.raises(InputError, match="an earlier rpnkit"):
        folder.start("model", photos, OPTIONS)
    assert folder.unfinished(3) == [2]


def test_a_worker_that_runs_out_of_memory_leaves_its_shard_for_the_next_run(tmp_path, monkeypatch):
    seeded.write_photos(tmp_path / "photos", 1)
    photos, folder = list_photos([str(tmp_path / "photos")]), ShardFolder(*resolve(str(tmp_path / "out")))
    task = {"index": 0, "photos": pickle.dumps(folder.start("model", photos, OPTIONS)[0])}
    worker = _Worker(_Job(None, "cpu", None, None, None, None, folder))
    worker.model = load(toy_detector(tmp_path / "toy.onnx"))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "RETRY_PAUSES", (0,))
        patch.setattr(worker.model, "infer", lambda arrays: bytes(1 << 60))
        assert "Memory ran out on 1.png" in worker(task)["failure"]
    assert folder.unfinished(1) == [0] and folder.errors() == []
    assert worker(task) == {"detections": 1, "failure": ""}
    folder.start("model", photos, OPTIONS)
    assert folder.unfinished(1) == []


def test_a_shard_that_kills_every_worker_ends_the_job_until_it_is_run_again(tmp_path):
    files(tmp_path, "1.jpg")
    photos, folder = list_photos([str(tmp_path)]), ShardFolder(*resolve(str(tmp_path / "out")))
    for _ in range(2):
        folder.start("model", photos, OPTIONS)
        for _ in range(5):
            folder.begin(0)
        with pytest.raises(RequirementError, match="5 workers died on part-000000"):
            folder.begin(0)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model, a folder of ten photos and a damaged one, and what one process makes of them."""
    folder = tmp_path_factory.mktemp("job")
    files(folder, "photos/damaged.jpg")
    seeded.write_photos(folder / "photos/cam1", 7)
    seeded.write_photos(folder / "photos/cam2", 3)
    assert rpnkit("run", exported_seeded(), folder / "photos", "-o", folder / "alone.json").status == 2
    return exported_seeded(), folder / "photos", json.loads((folder / "alone.json").read_text())


def rows_in(folder):
    return [row for path in sorted(folder.glob("*.json")) for row in json.loads(path.read_text())]


@pytest.mark.slow
def test_two_workers_give_one_processs_results_though_one_is_killed(job, tmp_path):
    model, photos, expected = job
    command = [sys.executable, "-c", KILLING_JOB, model, photos.as_uri(), tmp_path.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[0])  # Ray then reports the death
    assert expected and rows_in(tmp_path) == expected and not list(tmp_path.glob(".*"))
    assert seen["workers"] == 2 and not seen["dashboards"]
    assert all(ip_address(host.removeprefix("::ffff:")).is_loopback for host in seen["hosts"]), seen


@pytest.mark.slow
def test_an_interrupted_job_resumes_without_redoing_finished_shards(job, tmp_path):
    model, photos, expected = job
    arguments = ["run", model, photos, "-o", tmp_path, "--ray"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a run in the background inherits it as ignored
    command = [sys.executable, "-m", "rpnkit", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, preexec_fn=listen) as first:
        assert any(b"shards done" in line for line in first.stderr)
        first.send_signal(signal.SIGINT)
        assert b"Traceback" not in first.communicate(timeout=120)[1]
    finished = {path: path.stat().st_ino for path in tmp_path.glob("*.json")}
    assert 0 < len(finished) < 11
    result = rpnkit_process(*arguments, without=["torch"], timeout=600)
    assert result.status == 2 and "damaged.jpg" in result.err
    assert rows_in(tmp_path) == expected and finished == {path: path.stat().st_ino for path in finished}


CLUSTER = """
import sys, ray
from rpnkit.runtime.scale_out.cluster import cluster
with cluster(None):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_a_running_cluster_is_joined_by_its_address_and_draws_too(job, tmp_path):
    _, photos, _ = job
    toy, pipes = (
        toy_detector(tmp_path / "toy.onnx", keypoint_spec()),
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    rpnkit("run", toy, photos, "-o", tmp_path / "alone.json", "--min-score", 0.55)
    on_loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], text=True, **pipes) as head:
        options = "-o", tmp_path / "out", "--draw", tmp_path / "drawn", "--ray", head.stdout.readline().strip()
        result = rpnkit_process("run", toy, photos, "--min-score", 0.55, *options, env=on_loopback, timeout=600)
        assert head.poll() is None
    assert result.status == 2 and "damaged.jpg" in result.err, result.err
    assert rows_in(tmp_path / "out") == json.loads((tmp_path / "alone.json").read_text())
    assert len(list((tmp_path / "drawn").rglob("*.jpg"))) == 10
