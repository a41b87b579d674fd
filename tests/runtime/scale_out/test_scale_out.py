import json
import os
import shutil
import signal
import subprocess
import sys
from ipaddress import ip_address

import pytest

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime.photos import find_photos
from rpnkit.runtime.scale_out.shards import ShardFolder, list_photos, resolve
from support.cases import ROOT, shared
from support.models import exported_detector
from tests.cli.running import rpnkit, rpnkit_process
from tests.runtime.specs import toy_detector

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
    assert [(photo.name, photo.open().path.read().decode()) for photo in photos] == list(zip(names, names, strict=True))


def test_a_folder_resumes_only_its_own_job(tmp_path):
    files(tmp_path, *(f"photos/{number}.jpg" for number in range(200)), "used/part-000000.json")
    photos, folder = list_photos([str(tmp_path / "photos")]), ShardFolder(*resolve(str(tmp_path / "out")))
    shards = folder.start("model", photos)
    assert [photo for shard in shards for photo in shard] == photos
    folder.finish(1, b"[]", ["a bad photo"])
    assert folder.start("model", photos) == shards and folder.unfinished(3) == [0, 2]
    assert folder.errors() == ["a bad photo"]
    folder.finish(1, b"[]", [])
    assert folder.errors() == []
    for job, message in ((("other", photos), "another model"), (("model", photos[1:]), "other photos")):
        with pytest.raises(InputError, match=message):
            folder.start(*job)
    for name, message in (("used", "unknown job"), ("photos/0.jpg", "is a file")):
        with pytest.raises(InputError, match=message):
            ShardFolder(*resolve(str(tmp_path / name))).start("model", photos)


def test_a_shard_that_kills_every_worker_ends_the_job_until_it_is_run_again(tmp_path):
    files(tmp_path, "1.jpg")
    photos, folder = list_photos([str(tmp_path)]), ShardFolder(*resolve(str(tmp_path / "out")))
    for _ in range(2):
        folder.start("model", photos)
        for _ in range(5):
            folder.begin(0)
        with pytest.raises(RequirementError, match="5 workers died on part-000000"):
            folder.begin(0)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model, a folder of ten photos and a damaged one, and what one process makes of them."""
    folder = tmp_path_factory.mktemp("job")
    files(folder, "photos/damaged.jpg")
    for path in sorted(shared("coco/images").iterdir())[:10]:
        shutil.copy(path, folder / "photos")
    assert rpnkit("run", exported_detector(), folder / "photos", "-o", folder / "alone.json").status == 2
    return exported_detector(), folder / "photos", json.loads((folder / "alone.json").read_text())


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
    with subprocess.Popen([sys.executable, "-m", "rpnkit", *arguments], cwd=ROOT, stderr=subprocess.PIPE) as first:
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
    toy, pipes = toy_detector(tmp_path / "toy.onnx"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    rpnkit("run", toy, photos, "-o", tmp_path / "alone.json")
    on_loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], text=True, **pipes) as head:
        options = "-o", tmp_path / "out", "--draw", tmp_path / "drawn", "--ray", head.stdout.readline().strip()
        result = rpnkit_process("run", toy, photos, *options, env=on_loopback, timeout=600)
        assert head.poll() is None
    assert result.status == 2 and "damaged.jpg" in result.err, result.err
    assert rows_in(tmp_path / "out") == json.loads((tmp_path / "alone.json").read_text())
    assert len(list((tmp_path / "drawn").iterdir())) == 10
