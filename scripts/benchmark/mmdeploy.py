"""`python -m scripts.benchmark.mmdeploy`: our file against mmdeploy's, both in a stock ONNX Runtime on one thread.

It runs in the environment of scripts/test_mmdetection.sh, with mmdeploy added:
    .venv-mmdetection/bin/python -m pip install --no-deps mmdeploy==1.3.1 aenum multiprocess dill prettytable wcwidth

The models are the zoo's ResNet-50 FPN configs at 800x1333, with seeded weights. Only the session's call is timed.
Each side's own post-processing then gives the boxes and masks that are compared with mmdetection's.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from mmdeploy.apis import build_task_processor, torch2onnx
from mmdeploy.apis.core import no_mp
from mmengine.config import Config
from PIL import Image
from torch.onnx import symbolic_opset9

from rpnkit import runtime
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from scripts.benchmark.racing import HEADER, LEAST_AGREEMENT, Contender, Result, Track
from support.comparing import Found, count_matches, found, from_runtime
from support.mmdetection import photos, predict, read, save, seeded_model
from support.models import session

MODELS = {
    "Faster R-CNN": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "Cascade Mask R-CNN": "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py",
}
OURS, THEIRS = "rpnkit", "mmdeploy"


class Route(NamedTuple):
    run: Callable[[int], list[np.ndarray]]
    detections: Callable[[list[np.ndarray]], Found]  # from what `run` returns


def race(track: Track, work: str, folder: Path) -> tuple[Result, dict[str, float]]:
    """The result, which judges the boxes, and each side's share of detections that are right with their masks."""
    config = read(MODELS[work])
    resize = config.test_dataloader.dataset.pipeline[1]
    scale, resize.scale = resize.scale, (320, 200)  # seeding the weights needs no large image
    model = seeded_model(config)
    model.cfg.test_dataloader.dataset.pipeline[1].scale = scale
    files = save(model, folder)
    photo = np.array(Image.fromarray(photos()[0]).resize((800, 480)))
    (expected,) = predict(model, [photo])
    routes = {OURS: _ours(*files, photo), THEIRS: _theirs(*files, photo, has_masks=expected.masks is not None)}
    with_masks = {}

    def boxes_agree(side: str, _: int, outputs: list[np.ndarray]) -> float:
        actual = routes[side].detections(outputs)
        with_masks[side] = _share(actual, expected)
        return _share(actual._replace(masks=None), expected._replace(masks=None))

    contenders = {side: Contender(route.run, partial(boxes_agree, side)) for side, route in routes.items()}
    return track.race(work, contenders, 1).result(OURS, THEIRS), with_masks


def _share(actual: Found, expected: Found) -> float:
    """Of the detections that agree within 0.05 px, and whose masks overlap by 0.99."""
    matched, total = count_matches([actual], [expected], pixels=0.05)
    return matched / total


def _ours(config: Path, weights: Path, photo: np.ndarray) -> Route:
    path = config.with_name("rpnkit.onnx")
    spec = to_onnx(load_source(config, weights), path)
    stock, (batch,) = session(path), runtime.preprocess(spec, [photo])

    def detections(outputs: list[np.ndarray]) -> Found:
        return from_runtime(runtime.postprocess(spec, batch, dict(zip(spec.output_names, outputs, strict=True)))[0])

    return Route(lambda _: stock.run(None, batch.inputs), detections)


def _theirs(config: Path, weights: Path, photo: np.ndarray, has_masks: bool) -> Route:
    path, bgr = config.with_name("mmdeploy.onnx"), np.ascontiguousarray(photo[..., ::-1])
    deployment = _deployment(has_masks)
    # mmdeploy needs the exporter that PyTorch no longer uses by default, and a helper that it has dropped.
    with (
        patch.object(torch.onnx, "export", partial(torch.onnx.export, dynamo=False)),
        patch.object(symbolic_opset9, "_cast_Long", lambda g, x, _: g.op("Cast", x, to_i=7), create=True),
        no_mp(),
    ):
        torch2onnx(bgr, str(path.parent), path.name, deployment, str(config), str(weights), device="cpu")
    task = build_task_processor(Config.fromfile(config), deployment, "cpu")
    wrapper, stock = task.build_backend_model([str(path)]), session(path)
    batch = wrapper.data_preprocessor(task.create_input(bgr)[0], False)
    feeds = {"input": batch["inputs"].numpy()}
    # mmdeploy reads the config's `test_pipeline`, and mmdetection its data loader's.
    np.testing.assert_array_equal(feeds["input"], load_source(config, weights).inputs(photo)["images"])

    def detections(outputs: list[np.ndarray]) -> Found:
        boxes, labels, *masks = (torch.from_numpy(output.copy()) for output in outputs)
        wrapper.postprocessing_results(boxes, labels, masks[0] if masks else None, batch["data_samples"])
        rows = batch["data_samples"][0].pred_instances
        return found(rows.bboxes, rows.scores, rows.labels, rows.get("masks"))

    return Route(lambda _: stock.run(None, feeds), detections)


def _deployment(has_masks: bool) -> Config:
    """The values of mmdeploy's dynamic configs for ONNX Runtime, which its wheel leaves out."""
    outputs = ["dets", "labels", *["masks"] * has_masks]
    axes: dict[str, Any] = {name: {0: "batch", 1: "rows"} for name in outputs}
    selection = {
        "score_threshold": 0.05,
        "iou_threshold": 0.5,
        "max_output_boxes_per_class": 200,
        "pre_top_k": 5000,
        "keep_top_k": 100,
        "background_label_id": -1,
        "export_postprocess_mask": False,
    }
    onnx_config = {
        "type": "onnx",
        "opset_version": 11,
        "keep_initializers_as_inputs": False,
        "input_names": ["input"],
        "output_names": outputs,
        "dynamic_axes": axes | {"input": {0: "batch", 2: "height", 3: "width"}},
        "optimize": False,  # its optimiser is compiled against an old PyTorch
    }
    codebase = {"type": "mmdet", "task": "ObjectDetection", "model_type": "end2end", "post_processing": selection}
    return Config({"onnx_config": onnx_config, "codebase_config": codebase, "backend_config": {"type": "onnxruntime"}})


def main() -> int:
    parser = argparse.ArgumentParser(description="Race rpnkit's export against mmdeploy's.")
    parser.add_argument("--seconds", type=float, default=60, help="for each race, which has at least three rounds")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    parser.add_argument("--only", choices=MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    track = Track(arguments.seconds, time.process_time if arguments.cpu_time else time.perf_counter)
    races = []
    for work in [arguments.only] if arguments.only else MODELS:
        with TemporaryDirectory() as folder:
            races.append(race(track, work, Path(folder)))
    print(HEADER, *(result for result, _ in races), "", sep="\n")
    for result, with_masks in races:
        for side, share in result.agreement.items():
            print(f"{result.work}, {side}: {share:.0%} of mmdetection's boxes, {with_masks[side]:.0%} with any masks")
    return int(any(with_masks[OURS] < LEAST_AGREEMENT for _, with_masks in races))


if __name__ == "__main__":
    sys.exit(main())
