"""Work that other processes may do ahead of this one, to leave it in the cache."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile

# Not multiprocessing: a fork cannot follow CUDA's start, and its other methods run the user's script again.
_PROGRAM = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


class SideProcesses:
    """A context that ends every process that it started.

    Failures are not reported. The caller does whatever is left undone, and meets the same error if there is one.
    """

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, work: Callable[[], object]) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "CUDA_VISIBLE_DEVICES": "",  # PyTorch's exporter would otherwise take memory on each GPU
            "OMP_NUM_THREADS": "1",
        }
        with TemporaryFile(buffering=0) as request:
            request.write(pickle.dumps(work))
            request.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                stdin=request,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=Path(__file__).parents[2],  # a file in the user's folder must not pass for a library
                env=environment,
            )
        self._processes.append(process)

    def wait(self) -> None:
        for process in self._processes:
            process.wait()

    def __enter__(self) -> "SideProcesses":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
        self.wait()
