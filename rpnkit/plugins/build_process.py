"""The builder's own process. `build_job.py` starts it in a folder that holds the job, and reads its log."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

from polygraphy.backend import trt as polygraphy_trt
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from rpnkit.plugins import timing_cache
from rpnkit.plugins.build_job import ENGINE, GRAPH, JOB, UNPARSED, UNWRITTEN, Job
from rpnkit.runtime.backends.engine_file import import_tensorrt


def build(job: Job) -> bytes:
    gpu = job.toolkit.gpu
    if job.has_plugins and gpu:
        from rpnkit.plugins.registry import register_plugins
        from rpnkit.runtime.formats.onnx_file import read_onnx

        register_plugins(read_onnx(GRAPH), gpu.compute_capability, job.toolkit.ptx_version)
    try:
        # The parser holds the weights, so it stays until the build is over.
        builder, network, parser = polygraphy_trt.network_from_onnx_path(GRAPH, strongly_typed=True)
    except PolygraphyException:
        sys.exit(UNPARSED)
    config = _configure(job, builder, network)
    cache = job.timing_cache and timing_cache.attach(config, job.timing_cache)
    engine = bytes(polygraphy_trt.engine_bytes_from_network((builder, network, parser), config))
    try:
        if job.timing_cache:
            timing_cache.store(config, cache, job.timing_cache)
    except OSError as error:
        G_LOGGER.warning(f"The timing cache was not saved, so the next build will be no quicker: {error}")
    return engine


def _configure(job: Job, builder: Any, network: Any) -> Any:
    profile = polygraphy_trt.Profile()
    for name, bounds in job.profile.items():
        profile.add(name, bounds.min, bounds.opt, bounds.max)
    if job.toolkit.package == "tensorrt_rtx":
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        config = CreateConfigRTX(profiles=[profile], use_gpu=job.toolkit.gpu is not None)(builder, network)
    else:
        config = polygraphy_trt.CreateConfig(profiles=[profile])(builder, network)
    flags = import_tensorrt(job.toolkit.package, "Building an engine").BuilderFlag
    (config.set_flag if job.tf32 else config.clear_flag)(flags.TF32)
    if hasattr(flags, "STRICT_NANS"):  # from 10.6. The stages drop NaN, so it must not be optimised away
        config.set_flag(flags.STRICT_NANS)
    return config


def _end_with_parent(folder: Path) -> None:
    """The parent holds our input open and never writes to it, so it ends only when the parent dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    try:
        for name in (JOB, GRAPH, ENGINE):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
    finally:
        os._exit(1)


def main() -> None:
    job = Job.model_validate_json(Path(JOB).read_bytes())
    threading.Thread(target=_end_with_parent, args=[Path.cwd()], daemon=True).start()
    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.WARNING, False
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # an abort flushes nothing
    engine = build(job)
    try:
        Path(ENGINE).write_bytes(engine)
    except OSError as error:
        print(error.strerror)
        sys.exit(UNWRITTEN)


if __name__ == "__main__":
    main()
