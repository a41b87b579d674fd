"""Whether Triton can launch a kernel here. It compiles a C module of its own for that, when it is first used."""

import os
import shutil
import sysconfig
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from rpnkit.errors import RequirementError


def current_target() -> GPUTarget:
    """The current GPU, as Triton's compiler takes it."""
    try:
        return triton.runtime.driver.active.get_current_target()
    except Exception as error:  # the compiler's failure, a failed assertion or a RuntimeError
        raise RequirementError(
            f"Triton, which runs the kernels on CUDA, does not start ({str(error)[:200]}). It needs an NVIDIA driver, "
            f"a C compiler and Python.h. {' '.join(_missing_build_tools()) or 'Check the driver with nvidia-smi.'}"
        ) from error


def _missing_build_tools() -> list[str]:
    missing = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing.append(f"There is no {' or '.join(compilers)}: install a compiler (apt install gcc), or name it in CC.")
    if not Path(include := sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        missing.append(f"There is no Python.h in {include}: apt install python{sysconfig.get_python_version()}-dev.")
    return missing
