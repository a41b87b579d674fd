"""The bundled sample: a real RPN head's outputs on a public-domain photo, with the spec that they belong to."""

import json
from pathlib import Path

from safetensors import safe_open

import rpnkit
from rpnkit.errors import require
from rpnkit.evaluate.data.samples import find_data
from rpnkit.evaluate.parity.references import Reference, live_reference
from rpnkit.frameworks import Source
from rpnkit.spec import ModelSpec, ProposalSpec

SAMPLE = Path(rpnkit.__file__).parent / "data" / "sample.safetensors"


def open_sample() -> tuple[Source, Reference]:
    """What `deploy` takes."""
    require("torch", "export", "The demo")
    with safe_open(SAMPLE, "np") as file:
        proposals = ProposalSpec.from_dict(json.loads(file.metadata()["spec"]))
    spec = ModelSpec.of_postprocessor(proposals)
    return Source(spec, proposals), live_reference(spec, find_data([SAMPLE], spec), None, None)
