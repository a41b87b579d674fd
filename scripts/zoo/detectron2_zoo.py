"""The configs that come with detectron2."""

from pathlib import Path

import torch
from detectron2 import model_zoo
from detectron2.model_zoo.model_zoo import _ModelZooUrls

from rpnkit.frameworks import load_source
from support.seeded import photo
from support.seeded_detectron2 import spread

_FOLDER = Path(model_zoo.__file__).parent / "configs"
_SMALL = {"INPUT.MIN_SIZE_TEST": 192, "INPUT.MAX_SIZE_TEST": 320}
# Four classes, since among 80 or 1,200 seeded ones hardly any would pass the score threshold.
_FEW = {
    ".yaml": {"MODEL.ROI_HEADS.NUM_CLASSES": 4, "MODEL.RPN.POST_NMS_TOPK_TEST": 30, "TEST.DETECTIONS_PER_IMAGE": 10},
    ".py": {
        "model.roi_heads.num_classes": 4,
        "model.proposal_generator.post_nms_topk": [30, 30],
        "model.roi_heads.box_predictor.test_topk_per_image": 10,
    },
}


def configs() -> dict[Path, bool]:
    """The files under `common` and those named Base are parts of configs."""
    files = sorted(path for path in _FOLDER.glob("*/*") if path.suffix in _FEW and path.parent.name != "common")
    return {path: _ModelZooUrls.query(str(path.relative_to(_FOLDER))) is not None for path in files}


def seeded(config: Path, folder: Path) -> tuple[Path, dict]:
    overrides = _SMALL | _FEW[config.suffix]
    model = load_source(config, overrides=overrides, random_weights=True).original.model
    torch.save({"model": spread(model, photo(192, 256)).state_dict()}, folder / "model_final.pth")
    return folder / "model_final.pth", overrides
