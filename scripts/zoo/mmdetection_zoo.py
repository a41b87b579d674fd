"""The configs that come with mmdetection."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from rpnkit.frameworks import load_source
from support.mmdetection import ZOO, save, spread
from support.seeded import photo

_CHEAP = {
    "test_dataloader.dataset.pipeline.1.scale": [320, 200],
    "model.test_cfg.rpn.max_per_img": 50,
    "model.test_cfg.rcnn.max_per_img": 10,
}
_FRAGMENTS = ("_base_", "common")  # folders of the parts that other configs inherit


def configs() -> dict[Path, bool]:
    published = set()
    for index in ZOO.rglob("metafile.yml"):
        listing = yaml.safe_load(index.read_text())
        for model in listing if isinstance(listing, list) else listing.get("Models", ()):
            if model.get("Weights"):
                published.add(unquote(Path(model["Config"]).name))  # the folders there are often out of date
    paths = sorted(path for path in ZOO.rglob("*.py") if path.relative_to(ZOO).parts[0] not in _FRAGMENTS)
    return {path: path.name in published for path in paths}


def seeded(config: Path, folder: Path) -> tuple[Path, dict[str, Any]]:
    model = load_source(config, overrides=_CHEAP, random_weights=True).original.model
    # Spread on a picture of the kind that is verified. On another kind a deep model's scores saturate, and tie.
    return save(spread(model, photo()), folder)[1], _CHEAP
