import json
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from rpnkit.runtime import load
from rpnkit.runtime.photos import read_photo
from support import seeded
from support.cases import small_spec
from support.models import exported, exported_seeded
from tests.cli.running import rpnkit, rpnkit_process
from tests.runtime.specs import detector_spec, toy_detector


@pytest.fixture
def toy(tmp_path):
    return toy_detector(tmp_path / "toy.onnx")


def save(path, grey=200, size=(48, 64)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size[::-1], (grey,) * 3).save(path, "PNG")
    return path


def many_photos(folder, count):
    """Links to photos of seven shapes."""
    originals = [save(folder / f".{n}", 200, (300 + 40 * n, 640)) for n in range(7)]
    for number in range(count):
        os.link(originals[number % 7], folder / f"{number}.png")
    return folder


def test_rows_are_coco_results_in_the_photos_own_pixels_and_need_no_torch(tmp_path):
    spec = detector_spec().replace(class_names=["cat", "dog", "cow"], category_ids=[17, 18, 21])
    for name, grey in (("000042.jpg", 200), ("dark.png", 0), ("sub folder/café.PNG", 180)):
        save(tmp_path / "photos" / name, grey, (192, 320))
    arguments = toy_detector(tmp_path / "toy.onnx", spec), tmp_path / "photos", "-o", tmp_path / "new/results.json"
    result = rpnkit_process("run", *arguments, without=["torch", "onnx", "onnx_ir"])
    assert (result.status, result.err) == (0, "") and "2 detections in 3 photo(s)" in result.out
    first, second = json.loads((tmp_path / "new/results.json").read_text())
    assert list(first) == ["image_id", "file_name", "category_id", "category_name", "bbox", "score", "segmentation"]
    assert [first[key] for key in list(first)[:5]] == [42, "000042.jpg", 18, "dog", [80, 48, 160, 96]]
    assert first["segmentation"]["size"] == [192, 320]
    assert second["image_id"] == second["file_name"] == "sub folder/café.PNG"


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_unreadable_photos_are_named_and_the_others_are_written_in_order(toy, tmp_path, batch_size):
    for number in range(30):
        save(tmp_path / f"photos/{number:02}.png", 130 + 4 * number, (48, 64) if number % 3 else (64, 48))
    (tmp_path / "photos/07.png").write_bytes(b"not a photo")
    (tmp_path / "photos/link.png").symlink_to("absent.png")
    result = rpnkit("run", toy, tmp_path / "photos", "-o", tmp_path / "out.json", "--batch-size", batch_size)
    assert result.status == 2 and "07.png" in result.err and "link.png" in result.err and "2 photo(s)" in result.err
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["image_id"] for row in rows] == [number for number in range(30) if number != 7]
    with load(toy) as model:
        alone = [model.detect([read_photo(tmp_path / "photos" / row["file_name"])])[0].scores[0] for row in rows]
    np.testing.assert_allclose([row["score"] for row in rows], alone, atol=1e-5)  # the toy's sum, in another order


def test_two_files_with_one_stem_each_get_an_id_and_a_picture(toy, tmp_path):
    for name in ("1.png", "1.jpg", "more/1.jpg", "more/2.jpg"):
        save(tmp_path / "photos" / name)
    result = rpnkit("run", toy, tmp_path / "photos", "-o", tmp_path / "out.json", "--draw", tmp_path / "drawn")
    assert (result.status, result.err) == (0, "")
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["image_id"] for row in rows] == ["1.jpg", "1.png", "more/1.jpg", 2]
    for name in ("1.jpg", "1.png.jpg", "more/1.jpg"):
        picture = read_photo(tmp_path / "drawn" / name).astype(int)
        colour = np.ptp(picture, axis=2)  # the photo is grey
        assert picture.shape == (48, 64, 3) and colour[30, 32] > 30 and colour[44, 4] < 8


def test_min_score_and_bit_depth_reach_every_photo(toy, tmp_path):
    save(tmp_path / "photos/1.png", 130)
    save(tmp_path / "photos/2.png", 204)
    Image.fromarray(np.full((48, 64), 3276, np.uint16)).save(tmp_path / "photos/3.png")  # 204 in 12 bits
    arguments = "run", toy, tmp_path / "photos", "-o", tmp_path / "out.json"
    result = rpnkit(*arguments)
    assert result.status == 2 and "3.png" in result.err and "--bit-depth" in result.err
    assert [row["image_id"] for row in json.loads((tmp_path / "out.json").read_text())] == [1, 2]
    assert rpnkit(*arguments, "--bit-depth", 12, "--min-score", 0.7).status == 0
    second, third = json.loads((tmp_path / "out.json").read_text())
    assert (second["image_id"], third["image_id"], third["score"]) == (2, 3, second["score"])


@pytest.mark.slow
def test_an_end_to_end_file_gives_the_ordinary_ones_results(tmp_path):
    seeded.write_photos(tmp_path / "photos", 3)
    rows = []
    for model in (exported_seeded(), exported_seeded(end_to_end=True)):
        options = "--min-score", 0.5, "--batch-size", 2, "--draw", tmp_path / "drawn"
        assert rpnkit("run", model, tmp_path / "photos", "-o", tmp_path / "out.json", *options).status == 0
        rows.append(json.loads((tmp_path / "out.json").read_text()))
    expected, actual = ([[row["image_id"], row["category_id"], *row["bbox"]] for row in side] for side in rows)
    assert len(expected) > 3
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01)  # the two resize in another order of operations


def test_wrong_arguments_are_named_and_no_input_is_overwritten(toy, tmp_path):
    photo, out = save(tmp_path / "photos/a.jpg"), tmp_path / "out.json"
    content = photo.read_bytes()
    for arguments, message in (
        ([toy, photo, "-o", photo], "would overwrite the input"),
        ([toy, photo, "-o", toy], "would overwrite the input"),
        ([toy, photo.parent, "-o", out, "--draw", photo.parent], "would overwrite the input"),
        ([toy, photo, "-o", photo.parent], "not an ordinary file"),
        ([toy, photo, "-o", out, "--draw", toy], "not a folder"),
        ([toy, tmp_path / "absent", "-o", out], "does not exist"),
        ([toy, toy, "-o", out], "No photo has results"),
        ([toy, photo, "-o", out.as_uri()], "Add --ray"),
        ([toy, "--ray", photo.parent, photo, "-o", out], "Put --ray after the photos"),
        ([toy, photo, "-o", out, "--device", "cuda:99"], "cuda:99"),
        ([toy, photo, "-o", out, "--batch-size", 2000], "1 to 1024"),
        ([toy, photo, "-o", out, "--min-score", 50], "50"),
        ([exported(small_spec()), photo, "-o", out], "takes RPN head outputs"),
    ):
        result = rpnkit("run", *arguments)
        assert result.status == 2 and message in result.err, arguments
        assert photo.read_bytes() == content and not out.exists(), arguments


def test_a_full_disk_leaves_the_old_results(toy, tmp_path):
    photos, out = many_photos(tmp_path / "photos", 60), tmp_path / "out/results.json"
    out.parent.mkdir()
    out.write_text("old")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # noqa: E731
    result = rpnkit_process("run", toy, photos, "-o", out, preexec_fn=limit)
    assert result.status == 2 and str(out) in result.err
    assert [path.read_text() for path in out.parent.iterdir()] == ["old"]


def test_ctrl_c_leaves_the_old_results(toy, tmp_path):
    photos, out = many_photos(tmp_path / "photos", 5000), tmp_path / "out/results.json"
    out.parent.mkdir()
    out.write_text("old")
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a run in the background inherits it as ignored
    with subprocess.Popen(
        [sys.executable, "-m", "rpnkit", "run", toy, photos, "-o", out], stderr=subprocess.PIPE, preexec_fn=listen
    ) as process:
        while process.poll() is None and not any(path.stat().st_size for path in out.parent.glob(".*")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130 and [path.read_text() for path in out.parent.iterdir()] == ["old"]


PEAK_MEMORY = """
import atexit, sys
from rpnkit.cli import main
atexit.register(lambda: print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]))
main()
"""


@pytest.mark.slow
def test_memory_is_flat_from_200_photos_to_2000(toy, tmp_path):
    peaks = []
    for count in (200, 2000):
        arguments = "run", toy, many_photos(tmp_path / str(count), count), "-o", tmp_path / "out.json"
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *arguments]).split()[-1]))
    assert peaks[1] - peaks[0] < 10_000  # KiB: about what 12 of these photos take


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_a_detectors_results_load_in_pycocotools(tmp_path):
    paths, truth = seeded.write_photos(tmp_path, 2), COCO()
    images = [{"id": n + 1, "height": height, "width": width} for n, (height, width) in enumerate(seeded.SIZES[:2])]
    truth.dataset = {"info": {}, "images": images, "categories": [], "annotations": []}
    truth.createIndex()
    assert rpnkit("run", exported_seeded(), tmp_path, "-o", tmp_path / "out.json").status == 0
    results = truth.loadRes(str(tmp_path / "out.json"))
    assert set(results.imgToAnns) == {1, 2}
    with load(exported_seeded(), threads=1) as model:
        [found] = model.detect([read_photo(paths[0])])
    np.testing.assert_array_equal([results.annToMask(row) for row in results.imgToAnns[1]], found.full_masks())
