"""One config at its real width, with seeded weights and small images: exported, then verified."""

from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import rpnkit
from rpnkit import runtime
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from support import seeded


def export_and_verify(zoo: ModuleType, config: Path) -> tuple[bool, str]:
    """Whether it passed, and the account of that. A model that finds nothing would prove nothing, and fails."""
    photos = seeded.photos(2)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        weights, overrides = zoo.seeded(config, Path(folder))
        source = load_source(config, weights, overrides)
        to_onnx(source, path)
        report = rpnkit.verify(path, data=photos, reference=source, threads=1)
        with runtime.load(path, threads=1) as model:
            boxes = sum(map(len, model.detect(photos)))
    return report.passed and boxes > 0, report.verdict
