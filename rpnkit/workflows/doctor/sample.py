"""The bundled sample's inputs, its exported post-processor and the reference's answer. None of them needs PyTorch."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

import rpnkit
from rpnkit.errors import RpnkitError

Arrays = dict[str, NDArray[Any]]

DATA = Path(rpnkit.__file__).parent / "data"
HEADS, MODEL, ANSWER = DATA / "sample.safetensors", DATA / "sample.onnx", DATA / "sample_answer.safetensors"
# Room for a GPU's exp and sigmoid. A wrong box is pixels away; `rpnkit verify` is the finer check.
_TOLERANCES = {"counts": 0, "boxes": 0.01, "scores": 1e-4}


class WrongAnswerError(RpnkitError):
    """A backend ran the sample, and did not return the reference's proposals."""


def sample_inputs() -> Arrays:
    """The head outputs with their ties broken, since TensorRT's own layers may order equal scores otherwise."""
    stored = load_file(HEADS)
    inputs = {name: stored[name].astype(np.float32) for name in stored if name.startswith(("objectness", "deltas"))}
    random = np.random.RandomState(0)  # unlike a Generator, it gives the same numbers in every NumPy
    for name in sorted(name for name in inputs if name.startswith("objectness")):
        inputs[name] += random.uniform(0, 0.1, inputs[name].shape).astype(np.float32)
    return inputs | {"image_sizes": stored["image_sizes"]}


def check_answer(outputs: Arrays) -> str:
    """Raise unless these are the reference's proposals for `sample_inputs`, in order. Returns a line that says so."""
    answer = load_file(ANSWER)
    count = answer["counts"][0]
    for name, tolerance in _TOLERANCES.items():
        if not (error := np.abs(outputs[name] - answer[name]).max()) <= tolerance:
            raise WrongAnswerError(
                f"It runs, but gives a wrong answer: the sample's {name} are up to {error:.3g} from the reference's. "
                "Do not use it. Update the driver and this package, and report the fault if it stays."
            )
    return f"The sample's {count:,} proposals match."
