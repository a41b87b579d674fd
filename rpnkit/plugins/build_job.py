"""Running TensorRT's builder in a process of its own, since it can abort, and explaining its log."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rpnkit.errors import InputError, RequirementError
from rpnkit.plugins.profiles import Profile
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.spec.record import Record

JOB, GRAPH, ENGINE = "job.json", "lowered.onnx", "engine.plan"  # in the folder that the builder's process runs in
UNPARSED, UNWRITTEN = 3, 4  # its exit status when TensorRT does not take the graph, or the folder not the engine
_PLUGIN_ERROR = "[ERROR] Exception caught in"  # how TensorRT prints an exception that a Python plugin raised


class TemporaryFolderError(RequirementError):
    """The builder's files do not fit in the temporary folder. No other lowering would fare better."""


class Job(Record):
    """What the builder's process is asked to do."""

    toolkit: Toolkit
    gpu_index: int
    profile: Profile
    has_plugins: bool
    tf32: bool
    timing_cache: Path | None


def run_job(job: Job, graph: bytes, subject: str) -> tuple[bytes, tuple[str, ...]]:
    """The engine of the lowered `graph`, and the builder's warnings. Errors call that engine `subject`."""
    with tempfile.TemporaryDirectory(prefix="rpnkit-build-") as folder:
        try:
            Path(folder, JOB).write_text(job.model_dump_json(), encoding="utf-8")
            Path(folder, GRAPH).write_bytes(graph)
        except OSError as error:
            raise _no_room(subject, len(graph), str(error.strerror)) from error
        status, log = _run_builder(job, folder)
        if status == UNWRITTEN:
            raise _no_room(subject, len(graph), log[-1])
        if status and any(os.strerror(errno.ENOSPC) in line for line in log):  # Triton's files, or TensorRT's own
            raise _no_room(subject, len(graph), os.strerror(errno.ENOSPC))
        # TensorRT may go on after a plugin's exception, with launch settings that were never filled in.
        if status or any(_PLUGIN_ERROR in line for line in log):
            raise _failure(job, subject, status, log)
        # The builder only warns when a layer cannot take the profile's smallest or largest shapes.
        if problem := next((line for line in log if "not self-consistent" in line), None):
            raise InputError(
                f"{job.toolkit} found that {subject} would fail at one end of its shape range. "
                f"Narrow the range with --shape or --image-size. It said: {problem}"
            )
        warnings = tuple(line.removeprefix("[W] ") for line in log if line.startswith("[W] "))
        return Path(folder, ENGINE).read_bytes(), warnings


def _run_builder(job: Job, folder: str) -> tuple[int, list[str]]:
    """The process's exit status, and the lines that it printed."""
    with subprocess.Popen(
        [sys.executable, "-m", "rpnkit.plugins.build_process"],
        cwd=folder,
        env=_environment(job),
        stdin=subprocess.PIPE,  # the builder ends when this closes, and so does not outlive us
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout is not None
        try:
            output = process.stdout.read().decode(errors="replace")
            status = process.wait()
        except BaseException:
            process.kill()
            process.wait()
            raise
    return status, [line.strip() for line in output.splitlines() if line.strip()]


def _environment(job: Job) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(job.toolkit.package == "tensorrt_rtx")),
        "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
        "TRITON_INTERPRET": "0",  # the interpreter cannot compile the plugins
    }
    if job.toolkit.gpu:  # TensorRT builds on the first GPU that it sees, so it is shown only this one
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[job.gpu_index] if visible else str(job.gpu_index)
    return environment


def _no_room(subject: str, graph_bytes: int, cause: str) -> TemporaryFolderError:
    return TemporaryFolderError(
        f"The temporary folder {tempfile.gettempdir()} has no room to build {subject} ({cause}). It must hold the "
        f"graph, of {graph_bytes / 1e6:,.1f} MB, and the engine. Free some space, or set TMPDIR to another folder."
    )


def _failure(job: Job, subject: str, status: int, log: list[str]) -> RequirementError:
    ending = "could not build"
    remedy = "Try --lowering plain." if job.has_plugins else "Try a lower --max-batch, or one --image-size."
    if status < 0:
        cause = "perhaps out of memory" if -status == signal.SIGKILL else signal.strsignal(-status)
        ending = f"crashed (signal {-status}, {cause}) while building"
    elif status == UNPARSED and not job.has_plugins:
        remedy = "Replace this layer in the network and export it again, or try a newer TensorRT."
    # A plugin's exception causes whatever TensorRT says next, and is repeated for each tactic that TensorRT tries.
    causes = list(dict.fromkeys(line for line in log if "[ERROR] " in line))
    errors = [line for line in log if line.startswith("[E] ")]
    # The parser leads up to its cause, and the builder starts with it.
    shown = causes[:3] + (errors[-1:] if status == UNPARSED else errors[:3]) or log[-1:]
    return RequirementError(
        f"{job.toolkit} {ending} {subject}. {remedy}" + "".join(f"\n  {line[:600]}" for line in shown)
    )
