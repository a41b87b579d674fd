"""What `rpnkit run` replaces: `python plain_loop.py MODEL_FOLDER PHOTOS RESULTS.json`, with torchvision alone."""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.mask import encode
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    model, rows = import_module("small_detector").mask_rcnn(), []
    for path in sorted(Path(sys.argv[2]).iterdir()):
        with torch.inference_mode():
            (found,) = model([to_tensor(Image.open(path).convert("RGB"))])
        boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
        for box, label, score, mask in zip(boxes, found["labels"], found["scores"], found["masks"], strict=True):
            rle = encode(np.asfortranarray(mask[0] > 0.5))
            row = {"image_id": int(path.stem), "category_id": int(label), "bbox": box, "score": float(score)}
            rows.append(row | {"segmentation": rle | {"counts": rle["counts"].decode()}})
    Path(sys.argv[3]).write_text(json.dumps(rows))
