"""Exported models, each made once for a whole test run because tracing is slow."""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import onnxruntime
from filelock import FileLock

from rpnkit.export import to_onnx, tracing
from support import families, seeded
from support.cases import ROOT, small_detector


@cache
def _folder():
    """Named after the code that decides the files' content, so that no run meets a stale one."""
    parts = ("export", "reference", "spec", "frameworks", "runtime/formats")
    sources = sorted(path for part in parts for path in (ROOT / "rpnkit" / part).rglob("*.py"))
    sources += [Path(seeded.__file__), Path(families.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    folder = Path(os.environ.get("RPNKIT_TEST_MODELS") or Path(tempfile.gettempdir()) / f"rpnkit-models-{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def without_gpu_bodies():
    """A context for tests that never run those bodies, which take most of an export's time."""
    every_job = tracing._jobs

    def cpu_jobs(calls):
        stages = {call.name for call in calls}
        return {name: job for name, job in every_job(calls).items() if name in stages}

    return patch.object(tracing, "_jobs", cpu_jobs)


def _once(key, make_source, options):
    path = _folder() / f"{hashlib.sha256(repr((key, sorted(options.items()))).encode()).hexdigest()[:16]}.onnx"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            to_onnx(make_source(), path, **options)
    return path


def exported(spec, **options):
    """The post-processor of `spec`. Do not change the file."""
    return _once(spec.to_dict(), lambda: spec, options)


def exported_for_cpu(spec):
    """The same, `without_gpu_bodies`."""
    with without_gpu_bodies():
        return _once(("cpu", spec.to_dict()), lambda: spec, {})


def exported_detector(masks=True, **options):
    """The small trained detector. Do not change the file."""
    module = small_detector()
    return _once(masks, module.mask_rcnn if masks else module.faster_rcnn, options)


def exported_seeded(masks=True, **options):
    """The seeded detector, which needs no test data. Do not change the file."""
    return _once(("seeded", masks), seeded.mask_rcnn if masks else seeded.faster_rcnn, options)


def exported_family(name, **options):
    """The detector that `support.families` has under that name. Do not change the file."""
    return _once(("family", name), getattr(families, name), options)


def session(model, threads=1):
    """A stock ONNX Runtime session, from a path or bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
