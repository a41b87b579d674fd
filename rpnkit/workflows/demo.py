"""`demo`: deploy the bundled sample, which is a real RPN head's outputs on a public-domain photo, with their spec."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from safetensors import safe_open

import rpnkit
from rpnkit import errors
from rpnkit.evaluate.progress import Progress
from rpnkit.files import StrPath
from rpnkit.report.schema import Report
from rpnkit.spec import ProposalSpec
from rpnkit.workflows.deploy import deploy

SAMPLE = Path(rpnkit.__file__).parent / "data" / "sample.safetensors"


def demo(
    output: StrPath,
    require: Literal["tensorrt"] | None,
    device: str | None,
    threads: int | None,
    progress: Progress,
    command: Sequence[str],
) -> Report:
    errors.require("torch", "export", "The demo")
    with safe_open(SAMPLE, "np") as file:
        spec = ProposalSpec.from_dict(json.loads(file.metadata()["spec"]))
    return deploy(
        spec,
        data=SAMPLE,
        output=output,
        require=require,
        device=device,
        threads=threads,
        progress=progress,
        command=command,
    )
