"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

SOURCE_HELP = "A spec or config file, torchvision:NAME, or FILE.py:function / module:function returning a model."

SourceArgument = Annotated[str, Argument(metavar="SOURCE", help=SOURCE_HELP)]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A .onnx file or a .plan engine.")]

Weights = Annotated[Path | None, Option("--weights", metavar="FILE", help="The source's checkpoint.")]
WeightsKey = Annotated[
    str | None,
    Option("--weights-key", metavar="KEY", help="The checkpoint's set of weights, such as model_ema."),
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one of the source's settings. Repeatable.")
]
ClassNames = Annotated[Path | None, Option("--class-names", metavar="FILE", help="The names of the source's classes.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Allow a source with no trained weights.")]

Precision = Annotated[
    Literal["fp32", "fp16", "int8"] | None,
    Option("--precision", help="Of the networks. Box arithmetic and NMS stay in float32.  [default: fp32]"),
]
Calibration = Annotated[
    list[Path] | None,
    Option("--calibration", metavar="PATH...", help="For int8: photos like those that the model will see."),
]
MinAgreement = Annotated[
    float | None,
    Option("--min-agreement", metavar="SHARE", help="Of fp32's confident objects that int8 keeps.  [default: 0.95]"),
]
ProposalsOnly = Annotated[bool, Option("--proposals-only", help="Stop at the proposals: no second stage.")]
Inline = Annotated[bool, Option("--inline", help="Flatten the file, for runtimes that take no ONNX functions.")]
Target = Annotated[
    Literal["cpu", "cuda"] | None,
    Option("--target", help="The device that the file is tuned for in a stock runtime. It runs on both."),
]
EndToEnd = Annotated[
    bool, Option("--end-to-end", help="Take raw uint8 RGB photos: resize and normalise them inside the model.")
]

Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="SHAPES", help="Input shapes, as trtexec or Polygraphy spell them.")
]
ImageSize = Annotated[str | None, Option("--image-size", metavar="HxW", help="The photo's size, before resizing.")]
MaxBatch = Annotated[int | None, Option("--max-batch", metavar="N", min=1, help="The engine's largest batch.")]
TimingCache = Annotated[
    Path | None, Option("--timing-cache", metavar="FILE", help="By default, one in ~/.cache/rpnkit.")
]

MaxDrop = Annotated[
    float | None,
    Option("--max-drop", metavar="AP", help="Exit 1 if AP is further below the reference's.  [default: 0.001]"),
]

Data = Annotated[
    list[Path] | None,
    Option("--data", metavar="PATH...", help="Photos, or .safetensors / .npz head outputs: files or folders."),
]
BitDepth = Annotated[
    int | None,
    Option("--bit-depth", metavar="N", min=1, max=16, help="How many bits of a 16-bit photo are used."),
]
MinScore = Annotated[
    float | None, Option("--min-score", metavar="S", help="Leave out the detections that score below this.")
]
Device = Annotated[str | None, Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, Option("--threads", metavar="N", min=1, max=1024, help="CPU threads for the model.")]
JsonReport = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")]
HtmlReport = Annotated[Path | None, Option("--html", metavar="FILE", help="Write the report as one HTML page.")]
