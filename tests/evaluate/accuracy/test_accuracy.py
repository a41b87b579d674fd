import copy
import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rpnkit.errors import InputError
from rpnkit.evaluate.accuracy.annotations import Annotations, match_classes, read_annotations
from rpnkit.evaluate.accuracy.findings import Accuracy, drop_verdict, find_drops
from rpnkit.evaluate.accuracy.resampling import photo_weights
from rpnkit.evaluate.accuracy.scores import detection_scores, proposal_scores
from rpnkit.evaluate.accuracy.shapes import coco_mask, has_shape
from rpnkit.spec import ModelSpec
from rpnkit.workflows.eval import evaluate
from support.cases import shared, small_detector, small_spec
from support.models import exported, exported_detector
from tests.cli.running import rpnkit, rpnkit_process
from tests.runtime.specs import detector_spec, keypoint_spec, toy_detector

SIZE = (200, 300)
CATEGORIES = [{"id": 3, "name": "cat"}, {"id": 17, "name": "Hot_Dog"}]


def synthetic(photos):
    """Annotations with gaps in their ids, crowds and empty images; and rows near and far from them."""
    random, objects, rows = np.random.default_rng(0), [], []
    for key in range(10, 10 + photos):
        rows.append([])
        for number in range(key % 5 + 1):
            x, y, w, h = box = random.uniform([0, 0, 8, 8], [150, 80, 140, 110]).tolist()
            label = {"image_id": key, "category_id": int(random.choice([3, 17]))}
            if number:
                shape = {"bbox": box, "area": w * h, "segmentation": [[x, y, x + w, y, x, y + h]]}
                objects.append(label | shape | {"id": len(objects) + 1, "iscrowd": int(number == 4)})
            for moved in box + random.normal(0, 3, (40, 4)) * random.uniform(0.3, 3, (40, 1)):
                x, y, w, h = np.abs(moved).tolist()
                (mask,) = coco_masks.frPyObjects([[x, y, x + w, y, x, y + h]], *SIZE)
                shape = {"bbox": [x, y, w, h], "segmentation": mask | {"counts": mask["counts"].decode()}}
                rows[-1].append(label | shape | {"score": random.random()})
    images = [{"id": k, "file_name": f"{k}.jpg", "height": SIZE[0], "width": SIZE[1]} for k in range(10, 10 + photos)]
    return {"info": {}, "images": images, "annotations": objects, "categories": CATEGORIES}, rows


def pycocotools_result(data, rows, task, **params):
    truth = COCO()
    truth.dataset = copy.deepcopy(data)
    truth.createIndex()
    kept = ("image_id", "category_id", "score", {"segm": "segmentation"}.get(task, task))
    evaluation = COCOeval(truth, truth.loadRes([{key: row[key] for key in kept} for row in rows]), task)
    vars(evaluation.params).update(params)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats


def with_keypoints(data, rows, count=17):
    """Points on each box's diagonal. Some are not labelled, and some objects have none."""
    for entry in [*data["annotations"], *(row for part in rows for row in part)]:
        x, y, w, h = entry["bbox"]
        shown = [2 * (entry.get("id", 1) % 7 > 0 and point % 5 > 0) for point in range(count)]
        entry["keypoints"] = [v for n in range(count) for v in (x + w * n / count, y + h * n / count, shown[n])]
        entry["num_keypoints"] = sum(map(bool, shown))
    return data, rows


def scores(data, rows, tasks=("bbox", "segm")):
    photos = [(SIZE, part) for part in rows]
    if tasks == ["proposals"]:
        return proposal_scores(Annotations.from_dict(data), photos)
    return detection_scores(Annotations.from_dict(data), photos, [3, 17], tasks)


@pytest.mark.parametrize("task", ["bbox", "segm", "keypoints"])
def test_every_metric_equals_pycocotools(task):
    data, rows = with_keypoints(*synthetic(12))
    metrics = getattr(scores(data, rows, [task]), task)
    expected = pycocotools_result(data, [row for part in rows for row in part], task)
    assert [-1 if value is None else value for value in metrics.values()] == pytest.approx(expected)
    assert metrics["AP"] > 0.01


def test_other_keypoints_than_coco_s_take_their_category_s_sigmas():
    data, rows = with_keypoints(*synthetic(6), count=4)
    sigmas = [0.02, 0.03, 0.2, 0.1]
    data["categories"] = [category | {"sigmas": sigmas} for category in CATEGORIES]
    flat = [row for part in rows for row in part]
    expected = pycocotools_result(data, flat, "keypoints", kpt_oks_sigmas=np.array(sigmas))[0]
    assert scores(data, rows, ["keypoints"]).keypoints["AP"] == pytest.approx(expected)
    with pytest.raises(InputError, match="finds 17 keypoints, but the annotations have 4"):
        scores(data, with_keypoints(*synthetic(6))[1], ["keypoints"])


def test_recall_summed_over_chunks_equals_pycocotools():
    data, rows = synthetic(60)
    expected = pycocotools_result(data, [r for part in rows for r in part], "bbox", useCats=0, maxDets=[100, 300, 1000])
    recall = scores(data, rows, ["proposals"]).proposals
    assert list(recall.values()) == pytest.approx(expected[6:9]) and recall["AR@100"] < recall["AR@300"]


def test_a_model_that_finds_nothing_scores_zero():
    data, nothing = synthetic(5)[0], [[]] * 5
    assert scores(data, nothing).judged() == {"bbox AP": 0, "segm AP": 0}
    assert scores(data, nothing, ["proposals"]).proposals["AR@100"] == 0


@pytest.mark.parametrize("task", ["bbox", "segm", "keypoints", "proposals"])
def test_a_resample_scores_as_its_photos_do_when_they_are_written_out(task):
    data, rows = with_keypoints(*synthetic(8))
    drawn = np.repeat(range(8), photo_weights([image["file_name"] for image in data["images"]])[1].astype(int))
    images = [data["images"][photo] | {"id": key} for key, photo in enumerate(drawn)]
    objects = [
        entry | {"image_id": key}
        for key, photo in enumerate(drawn)
        for entry in data["annotations"]
        if entry["image_id"] == data["images"][photo]["id"]
    ]
    written_out = scores(data | {"images": images, "annotations": objects}, [rows[photo] for photo in drawn], [task])
    whole = scores(data, rows, [task])
    for metric, value in whole.judged().items():
        assert abs(move := whole.resampled[metric][0]) > 1e-3
        assert value + move == pytest.approx(written_out.judged()[metric], abs=1e-5)


def test_a_drop_fails_only_beyond_the_limit_and_the_noise():
    data, rows = synthetic(24)
    before = scores(data, rows, ["bbox"])

    def judged(changed_photos, before=before, max_drop=0.001):
        worse = [[row | {"score": row["score"] / 2} for row in part] for part in rows]
        for photo in changed_photos:
            worse[photo] = [row | {"bbox": [row["bbox"][0] + 9, *row["bbox"][1:]]} for row in worse[photo]]
        (drop,) = find_drops(before, scores(data, worse, ["bbox"]), max_drop)
        return drop.status, drop_verdict([drop], "the reference", 24, max_drop)

    assert judged([]) == ("holds", "Accuracy held against the reference (--max-drop is 0.001).")
    assert judged(range(24))[0] == "fell" and judged(range(24), max_drop=0.5)[0] == "holds"
    status, verdict = judged([3])
    assert status == "too few photos" and "too few photos (24) to tell whether" in verdict
    assert judged([], Accuracy(bbox={"AP": 2 * before.bbox["AP"]}))[0] == "fell"  # as a report of format 1 has it


def test_a_drop_that_one_photo_makes_is_noise_whatever_the_last_digit():
    before = Accuracy(bbox={"AP": 0.3015004}, resampled={"bbox AP": [0.0] * 200})
    now = Accuracy(bbox={"AP": 0.3}, resampled={"bbox AP": [0.0015, 0, -0.0015] * 66 + [0, 0]})
    assert [drop.status for drop in find_drops(before, now, 0.001)] == ["too few photos"]


@pytest.mark.parametrize("earlier_moves", [{}, {"bbox AP": [0.0] * 200}])
@pytest.mark.parametrize(("earlier", "status"), [(0.0365, "too few photos"), (0.07, "fell")])
def test_no_noise_excuses_a_halved_ap(earlier, status, earlier_moves):
    now = Accuracy(bbox={"AP": 0.035}, resampled={"bbox AP": np.linspace(-0.02, 0.04, 200).tolist()})
    before = Accuracy(bbox={"AP": earlier}, resampled=earlier_moves)
    assert [drop.status for drop in find_drops(before, now, 0.001)] == [status]


def test_the_order_of_the_photos_changes_neither_the_resamples_nor_the_digest():
    data, rows = synthetic(8)
    turned = data | {"images": data["images"][::-1], "annotations": data["annotations"][::-1]}
    assert scores(turned, rows[::-1], ["bbox"]).resampled == scores(data, rows, ["bbox"]).resampled
    digests = [
        Annotations.from_dict(d).digest() for d in (data, turned, data | {"annotations": data["annotations"][1:]})
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("polygon", [[[0, 0], [4, 0], [4, 3]], [[[0, 0], [4, 0], [4, 3]]], [0, 0, 4, 0, 4, 3]])
def test_a_polygon_is_read_as_pairs_too(polygon):
    assert coco_mask(polygon, 5, 5) == [[0, 0, 4, 0, 4, 3]]


def test_null_counts_are_no_mask():
    assert not has_shape({"size": [2, 3], "counts": None}) and coco_mask({"size": [2, 3], "counts": None}, 2, 3) is None


def test_annotations_as_tools_save_them_score_the_same(tmp_path):
    data, rows = synthetic(8)
    saved = copy.deepcopy(data)
    saved["images"] = [{"id": f"photo {image['id']}", "file_name": image["file_name"]} for image in data["images"]]
    saved["categories"].append({"id": 0, "name": None})
    for entry in saved["annotations"]:
        entry["keypoints"] = [None]
        del entry["area"]
        entry |= {"id": 0, "image_id": f"photo {entry['image_id']}", "category_id": str(entry["category_id"])}
        entry |= {"segmentation": entry["segmentation"][0], "iscrowd": bool(entry["iscrowd"]) or None}
    (tmp_path / "a.json").write_text(json.dumps(saved, indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert scores(read_annotations(tmp_path / "a.json").to_dict(), rows) == scores(data, rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["annotations"], "not COCO annotations"),
        (lambda data: data | {"annotations": []}, "nothing to score"),
        (lambda data: data | {"categories": CATEGORIES[:1]}, "category_id 17"),
        (lambda data: data | {"images": data["images"] * 2}, "given 2 times"),
        (lambda data: data | {"annotations": [data["annotations"][0] | {"bbox": [1, 2]}]}, "annotations.0.bbox"),
    ],
)
def test_wrong_annotations_are_named(tmp_path, change, message):
    (tmp_path / "a.json").write_text(json.dumps(change(synthetic(5)[0])))
    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path / "a.json")


@pytest.mark.parametrize(
    "mask",
    [
        {"size": [3, 2], "counts": [6]},
        {"size": [2, 3], "counts": 6},
        {"size": [2, 3], "counts": [5]},
        [[0, 0, 1e12, 0, 0, 1]],
        [["x"]],
        7,
        "0011",
    ],
)
def test_a_mask_that_the_evaluator_could_not_take_is_refused(mask):
    with pytest.raises(InputError):
        coco_mask(mask, 2, 3)


def matched(names=None, classes=None):
    pooling = {"dialect": "torchvision", "features": [0], "strides": [8], "output_size": 7, "sampling_ratio": 2}
    fields = {"kind": "detector", "proposals": small_spec(), "box_pooling": pooling | {"aligned": False}}
    fields |= {"detections": {"dialect": "torchvision", "num_classes": classes or len(names)}, "class_names": names}
    return match_classes(ModelSpec.from_dict(fields), Annotations.from_dict(synthetic(5)[0]))


def test_classes_are_matched_by_name_or_else_by_label():
    assert matched(["hot dog", "cat"]).categories == (17, 3)
    assert matched(["cat", "N/A", "hot-dog"]).categories == (3, None, 17)
    assert "Hot_Dog" in matched(["cat"]).notes[0]
    assert set(matched(classes=17).categories) == {3, 17, None}
    with pytest.raises(InputError, match=r"Hot_Dog.*'hot dgo'"):
        matched(["cat", "hot dgo"])
    with pytest.raises(InputError, match="do not line up"):
        matched(["bird"])
    with pytest.raises(InputError, match="labels 1 to 2"):
        matched(classes=2)


def test_a_postprocessor_and_missing_photos_are_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(synthetic(2)[0]))
    data = ("--images", tmp_path, "--annotations", tmp_path / "a.json")
    assert "post-processor" in rpnkit("eval", exported(small_spec()), *data).err
    command = ("eval", toy_detector(tmp_path / "toy.onnx"), *data)
    assert "2 of the 2 annotated photos are missing" in rpnkit(*command).err
    assert "overwrite" in rpnkit(*command, "--json", tmp_path / "a.json").err
    assert "without --reference" in rpnkit(*command, "--max-drop", 0).err


def test_keypoints_are_scored_in_the_photos_own_pixels(tmp_path):
    model = toy_detector(tmp_path / "toy.onnx", keypoint_spec())
    Image.new("RGB", SIZE[::-1], "white").save(tmp_path / "10.jpg")
    data = synthetic(1)[0] | {"categories": [{"id": 2}]}
    for points, expected in (([103, 81, 2, 197, 119, 2], 1), ([197, 119, 2, 103, 81, 2], 0)):
        data["annotations"] = [{"image_id": 10, "category_id": 2, "bbox": [75, 50, 150, 100], "keypoints": points}]
        (tmp_path / "a.json").write_text(json.dumps(data))
        report = evaluate(model, images=tmp_path, annotations=tmp_path / "a.json")
        assert report.keypoints["AP"] == pytest.approx(expected)


def test_boxes_and_masks_are_scored_in_the_photos_own_pixels_under_the_annotations_ids(tmp_path):
    model = toy_detector(tmp_path / "toy.onnx", detector_spec().replace(class_names=["bird", "hot dog", "cat"]))
    outline = [[75, 50, 225, 50, 225, 150, 75, 150]]  # the middle of the photo, where the toy finds its second class
    data = synthetic(2)[0] | {"categories": CATEGORIES}
    data["images"][1]["file_name"] = "from windows\\cafe\u0301.jpg"
    data["annotations"] = [{"image_id": 10, "category_id": 17, "bbox": [75, 50, 150, 100], "segmentation": outline}]
    (tmp_path / "a.json").write_text(json.dumps(data))
    Image.new("RGB", SIZE[::-1], "white").save(tmp_path / "10.jpg")
    (tmp_path / "from windows").mkdir()
    Image.new("RGB", SIZE[::-1], "black").save(tmp_path / "from windows/café.jpg")
    command = (
        "eval",
        model,
        "--images",
        tmp_path,
        "--annotations",
        tmp_path / "a.json",
        "--json",
        tmp_path / "ap.json",
    )
    assert rpnkit(*command).status == 0
    report = json.loads((tmp_path / "ap.json").read_text())
    assert report["bbox"]["AP"] == pytest.approx(1) and report["segm"]["AP75"] == pytest.approx(1)

    Image.new("RGB", SIZE, "white").save(tmp_path / "10.jpg")
    assert "the annotations say 200x300" in rpnkit(*command).err
    (tmp_path / "10.jpg").write_text("no photo")
    assert (result := rpnkit(*command)).status == 2 and "10.jpg" in result.err


@pytest.mark.slow
def test_without_torch_ap_is_that_of_torchvision_scored_by_pycocotools(tmp_path):
    images, annotations = shared("coco/images"), shared("coco/instances.json")
    data, model, rows = json.loads(annotations.read_text()), small_detector().mask_rcnn(), []
    for image in data["images"]:
        pixels = torch.from_numpy(np.array(Image.open(images / image["file_name"]).convert("RGB")))
        with torch.inference_mode():
            (found,) = model([pixels.permute(2, 0, 1) / 255])
        for box, label, score, mask in zip(
            *(found[key] for key in ("boxes", "labels", "scores", "masks")), strict=True
        ):
            row = {"image_id": image["id"], "category_id": int(label), "score": float(score)}
            row["segmentation"] = coco_masks.encode(np.asfortranarray(mask[0] > 0.5))
            rows.append(row | {"bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]})
    arguments = ("--images", images, "--annotations", annotations, "--json", tmp_path / "ap.json")
    assert rpnkit_process("eval", exported_detector(), *arguments, without=["torch"]).status == 0
    report = json.loads((tmp_path / "ap.json").read_text())
    for task in ("bbox", "segm"):
        expected = pycocotools_result(data, rows, task)[0]
        assert expected > 0.01 and report[task]["AP"] == pytest.approx(expected, abs=5e-4)


@pytest.fixture
def few_photos(tmp_path):
    """The options for three photos, whose categories have other ids."""
    data = json.loads(shared("coco/instances.json").read_text())
    data["images"] = data["images"][:3]
    ids = [image["id"] for image in data["images"]]
    data["annotations"] = [
        a | {"category_id": 90 - 9 * a["category_id"]} for a in data["annotations"] if a["image_id"] in ids
    ]
    data["categories"] = [category | {"id": 90 - 9 * category["id"]} for category in data["categories"]]
    (tmp_path / "few.json").write_text(json.dumps(data))
    return "--images", shared("coco/images"), "--annotations", tmp_path / "few.json", "--json", tmp_path / "ap.json"


@pytest.mark.slow
def test_a_drop_from_the_reference_fails(tmp_path, few_photos):
    (tmp_path / "names.txt").write_text("\n".join(small_detector().CLASSES))
    assert "--class-names" in rpnkit("eval", exported_detector(), *few_photos).err
    named = (*few_photos, "--class-names", tmp_path / "names.txt")
    named += ("--reference", f"{small_detector().__file__}:mask_rcnn")
    same = rpnkit("eval", exported_detector(), *named)
    assert same.status == 0 and "PASS" in same.out

    worse = onnx.load(exported_detector())
    (entry,) = (entry for entry in worse.metadata_props if entry.key == "rpnkit")
    spec = json.loads(entry.value)
    spec["preprocess"]["min_size"] = 96
    entry.value = json.dumps(spec)
    onnx.save(worse, tmp_path / "worse.onnx")
    result = rpnkit("eval", tmp_path / "worse.onnx", *named)
    report = json.loads((tmp_path / "ap.json").read_text())
    assert result.status == 1 and "bbox AP fell" in result.out
    assert not report["passed"] and report["bbox"]["AP"] < report["reference"]["bbox"]["AP"] - 0.001


@pytest.mark.slow
def test_a_proposals_only_model_gets_recall(tmp_path, few_photos):
    source = f"{small_detector().__file__}:faster_rcnn"
    assert rpnkit("eval", exported_detector(False, proposals_only=True), *few_photos, "--reference", source).status == 0
    report = json.loads((tmp_path / "ap.json").read_text())
    assert "bbox" not in report and 0 < report["proposals"]["AR@100"] < report["proposals"]["AR@1000"]
    assert report["proposals"] == pytest.approx(report["reference"]["proposals"], abs=1e-3)


@pytest.mark.parametrize(("average_precision", "is_empty"), [(0.0, True), (0.001, True), (0.002, False)])
def test_a_verdict_says_when_the_reference_had_nothing_to_lose(average_precision, is_empty):
    both = Accuracy(bbox={"AP": average_precision}, resampled={"bbox AP": [0.0] * 10})
    verdict = drop_verdict(list(find_drops(both, both, 0.001)), "the reference", 23, 0.001)
    assert ("proves nothing" in verdict) == is_empty
