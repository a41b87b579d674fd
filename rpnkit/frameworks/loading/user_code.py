"""`FILE.py:function` and `module:function`: the one place where rpnkit runs code, and only as the command line asks."""

import sys
import traceback
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from torch import nn

from rpnkit.errors import InputError, RpnkitError, unknown_name


def call_for_model(home: str, name: str) -> nn.Module:
    """Call the function `name` of the file or module `home`, with no arguments."""
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise InputError(f"There is no file {home}, from which to call {name}.")
    # As under `python FILE.py` and `python -m module`, the user's other modules are importable.
    folder = str(Path(home).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = _run_file(Path(home)) if is_file else import_module(home)
        function = getattr(module, name, None)
        if function is None:
            public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise InputError(f"In {home}: {unknown_name('function', name, public)}")
        if isinstance(function, nn.Module) or not callable(function):
            raise InputError(f"{home}:{name} is a {type(function).__name__}. Name a function that returns the model.")
        model = function()
    except RpnkitError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise InputError(f"{home}:{name} raised {type(error).__name__}{place}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{home}:{name} returned {type(model).__name__}, but must return a torch.nn.Module.")
    return model


def _run_file(path: Path) -> ModuleType:
    # Not under its own name, which may be that of a module already loaded.
    spec = spec_from_file_location(f"_rpnkit_source_{path.stem.replace('.', '_')}", path.resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
