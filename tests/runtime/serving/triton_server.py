"""The real Triton Inference Server, as scripts/install_triton_server.sh installs it, on a loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support.cases import ROOT, missing

ENVIRONMENT = ROOT / ".venv-triton"
_START_SECONDS = 300


def require_server():
    if not (ENVIRONMENT / "installed").exists():
        missing("needs Triton Inference Server: run scripts/install_triton_server.sh")


@contextmanager
def serve(repository):
    """Yield the server's gRPC address, once it has loaded and warmed up every model. It exits if one fails."""
    require_server()
    (packages,) = ENVIRONMENT.glob("lib/python3.??/site-packages")
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        port = _free_port()
        command = [
            packages / "pytriton/tritonserver/bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={_backends(packages, Path(scratch, 'backends'))}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            "--allow-http=false",
            "--allow-metrics=false",
        ]
        server = subprocess.Popen(command, env=_variables(packages), stdout=log, stderr=subprocess.STDOUT)
        try:
            _wait_until_started(server, Path(log.name))
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()
            server.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _backends(packages, folder):
    """The server follows links, and would then look for the stub in the wrong folder. So these are copies."""
    home, version = packages / "pytriton/tritonserver", packages.parent.name.removeprefix("python")
    shutil.copytree(home / "backends/python", folder / "python")
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", folder / "python")
    (folder / "onnxruntime").mkdir()
    shutil.copy(Path(__file__).with_name("onnxruntime_backend.py"), folder / "onnxruntime/model.py")
    return folder


def _variables(packages):
    """The stub embeds the Python that is first on the PATH."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{ENVIRONMENT / 'lib'}",
    }


def _wait_until_started(server, log):
    deadline = time.monotonic() + _START_SECONDS
    while "Started GRPCInferenceService" not in (text := log.read_text(errors="replace")):
        assert server.poll() is None and time.monotonic() < deadline, f"The server did not start:\n{text}"
        time.sleep(0.1)
