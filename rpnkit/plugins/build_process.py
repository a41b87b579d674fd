"""The builder's own process. `build.py` starts it in a folder that holds the job, and reads its log."""

import sys
from pathlib import Path
from typing import Any

from polygraphy import util
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.logger import G_LOGGER

from rpnkit.files import write_file
from rpnkit.plugins.build import ENGINE, GRAPH, JOB, Job


def build(job: Job) -> bytes:
    gpu = job.toolkit.gpu
    if job.has_plugins and gpu:
        from rpnkit.plugins.registry import register_plugins
        from rpnkit.runtime.onnx_file import read_onnx

        register_plugins(read_onnx(GRAPH), gpu.compute_capability, job.toolkit.ptx_version)
    profile = polygraphy_trt.Profile()
    for name, bounds in job.profile.items():
        profile.add(name, bounds.min, bounds.opt, bounds.max)
    if job.toolkit.package == "tensorrt_rtx":
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        configure = CreateConfigRTX(profiles=[profile], use_gpu=gpu is not None)
    else:
        configure = polygraphy_trt.CreateConfig(profiles=[profile], tf32=job.tf32)
    # The parser holds the weights, so it stays until the build is over.
    builder, network, parser = polygraphy_trt.network_from_onnx_path(GRAPH, strongly_typed=True)
    config = configure(builder, network)
    cache = _read_timing_cache(config, job.timing_cache)
    config.set_timing_cache(cache, ignore_mismatch=False)
    engine = bytes(polygraphy_trt.engine_bytes_from_network((builder, network, parser), config))
    try:
        _merge_timing_cache(config, cache, job.timing_cache)
    except OSError as error:
        G_LOGGER.warning(f"The timing cache was not saved, so the next build will be no quicker: {error}")
    return engine


def _read_timing_cache(config: Any, path: Path) -> Any:
    """The stored cache, or an empty one if there is none that TensorRT accepts."""
    stored = config.create_timing_cache(path.read_bytes()) if path.is_file() else None
    return config.create_timing_cache(b"") if stored is None else stored


def _merge_timing_cache(config: Any, cache: Any, path: Path) -> None:
    """The lock keeps what a build beside this one added. The rename keeps the file whole if this one is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with util.LockFile(str(path)):
        cache.combine(_read_timing_cache(config, path), ignore_mismatch=False)
        write_file(path, bytes(cache.serialize()))


if __name__ == "__main__":
    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.WARNING, False
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # an abort flushes nothing
    Path(ENGINE).write_bytes(build(Job.model_validate_json(Path(JOB).read_bytes())))
