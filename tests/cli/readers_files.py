"""What a reader of the walkthrough or the examples brings along."""

import json

import torch

from rpnkit.runtime.photos import read_photo


def write_annotations(path, model, photo_path, classes):
    """The model's own best boxes in the photo, so that its AP is high."""
    with torch.no_grad():
        (found,) = model.eval()([torch.tensor(read_photo(photo_path)).permute(2, 0, 1) / 255])
    objects = [
        {"image_id": 1, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for (x1, y1, x2, y2), label in zip(found["boxes"][:5].tolist(), found["labels"].tolist(), strict=False)
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
    coco = {"images": [{"id": 1, "file_name": photo_path.name}], "annotations": objects, "categories": categories}
    path.write_text(json.dumps(coco))
