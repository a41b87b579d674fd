"""Every launch at the usual sizes, and its code as ptxas assembles it."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from triton.backends.nvidia.compiler import get_ptxas

from rpnkit.kernels.detections import detection_chain
from rpnkit.kernels.launch import Geometry, Launch
from rpnkit.kernels.pooling import pooling_chain
from rpnkit.kernels.proposals import merge_chain, proposal_chain
from rpnkit.plugins.ptx import Ptx
from rpnkit.spec import DetectionSpec
from support.cases import SAMPLE, read_case
from support.gpu.workload import BASE_SIZE
from support.kernel_jobs import roi_align_spec

CLASSES, _CHANNELS = 90, 256


def base_chains(top_k: int = 1000) -> dict[str, Sequence[Launch]]:
    """Between them, every kernel in each of its forms."""
    spec = read_case(SAMPLE).spec.replace(pre_nms_top_n=top_k)
    return {
        "proposals": proposal_chain(spec, True),
        "size-test-first": proposal_chain(spec.replace(dialect="py-faster-rcnn", post_nms_top_n=30), False),
        "no-top-k": proposal_chain(spec.replace(dialect="tf-faster-rcnn-graph", min_size=0), False),
        "no-nms": proposal_chain(spec.replace(dialect="tf-faster-rcnn-top", min_size=0), False),
        "merge": merge_chain(spec),
        "pooling": pooling_chain(roi_align_spec("torchvision", 7)),
        "adaptive-pooling": pooling_chain(roi_align_spec("detectron2", 14)),
        "detections": detection_chain(DetectionSpec(dialect="torchvision", num_classes=CLASSES)),
    }


def launches(
    chain: Sequence[Launch], size: tuple[int, int] = BASE_SIZE, rows: int = 1000, heads: str = "float32"
) -> Iterator[tuple[Launch, dict[str, str], dict[str, tuple[int, ...]], Geometry]]:
    """Each launch of one of `base_chains` for an image of `size`, with its inputs' types and shapes."""
    shapes = {
        f"{name}_{level}": (1, channels, *(-(-side // (4 << level)) for side in size))
        for name, channels in (("objectness", 3), ("deltas", 12), ("features", _CHANNELS))
        for level in range(5)
    }
    types = dict.fromkeys(shapes, heads)
    shapes |= dict.fromkeys(("counts", "proposal_counts"), (1,)) | dict.fromkeys(("boxes", "proposals"), (1, rows, 4))
    shapes |= {"images": (1, 3, *size), "image_sizes": (1, 2), "cell_anchors": (3, 5, 4)}
    shapes |= {"class_logits": (1, rows, CLASSES + 1), "box_deltas": (1, rows, 4 * CLASSES + 4)}
    shapes |= {"candidate_boxes": (1, 5, rows, 4), "candidate_scores": (1, 5, rows)}
    types = {name: "int32" if name.endswith(("counts", "sizes")) else "float32" for name in shapes} | types
    for launch in chain:
        geometry = launch.geometry(shapes)
        yield launch, {name: types[name] for name in launch.input_names}, dict(shapes), geometry
        shapes |= zip(launch.output_types, geometry.shapes, strict=True)
        types |= launch.output_types


def assemble(ptx: Ptx, compute_capability: int) -> dict[str, int]:
    """With the options that a driver would use, which are not Triton's."""
    target = re.findall(r"\.target (\w+)", ptx.text)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx.text)
        command = [get_ptxas(compute_capability).path, "--verbose", f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return {
        "registers": int(re.findall(r"Used (\d+) registers", log)[0]),
        "spilled_bytes": int(re.findall(r"(\d+) bytes spill stores", log)[0]),
    }
