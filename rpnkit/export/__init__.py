"""Export-friendly modules, and the writer that traces them to one ONNX file."""

from rpnkit.errors import require

require("torch", "export", "Exporting")

from rpnkit.export.proposals import Proposals  # noqa: E402
from rpnkit.export.writer import to_onnx  # noqa: E402

__all__ = ["Proposals", "to_onnx"]
