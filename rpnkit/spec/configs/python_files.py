"""Configs that are Python. An mmdetection one is run as mmdetection itself runs it."""

import ast
import os
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rpnkit.errors import InputError, RequirementError, require
from rpnkit.files import StrPath
from rpnkit.spec.configs.loading import read_bytes


def python_dialect(path: StrPath) -> str:
    """Whose config a Python file is, told without running it.

    A LazyConfig imports from detectron2 or from its neighbours. mmdetection's import those only inside a `with`.
    """
    content = read_bytes(path)
    try:
        statements = ast.parse(content, Path(path).name).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"Cannot read {path} as Python: {type(error).__name__}: {error}.") from error
    modules = [alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + (node.module or "") for node in statements if isinstance(node, ast.ImportFrom)]
    return "detectron2" if any(name.partition(".")[0] in ("detectron2", "") for name in modules) else "mmdetection"


def load_python(path: Path) -> dict[str, Any]:
    """Its data, merged over that of its `_base_` files."""
    if path.suffix.lower() != ".py":  # mmengine would also run the Python tags of a YAML file
        raise InputError(
            f"{path} is a dump of an mmdetection config. Its type keys name code to run, and a YAML or JSON file never "
            "runs code. Give the .py config, or leave the weights out to get the post-processor."
        )
    require("mmengine", "export", "Reading an mmdetection config")
    from mmengine.config import Config

    try:
        contents = _read_with_bases(path)
        with TemporaryDirectory() as scratch:
            has_mark = any(content.startswith(BOM_UTF8) for content in contents.values())
            readable = _copy_without_marks(contents, Path(scratch)) if has_mark else path
            return Config.fromfile(readable, import_custom_modules=False).to_dict()
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"The _base_ files of {path} form a cycle, or it nests too deep.") from error
    except ImportError as error:
        raise RequirementError(
            f"{path} imports from a package, or inherits from one, and that failed: {error}. Install it, or use "
            "the merged copy of the config that mmdetection writes to its work_dir."
        ) from error
    except Exception as error:  # the file is a program, and may raise anything
        raise InputError(
            f"Cannot read {path} as an mmdetection config: {type(error).__name__}: {error}. "
            f"If it builds a model, name the function, as in {path.name}:function."
        ) from error


def _read_with_bases(path: Path) -> dict[Path, bytes]:
    """The file, then the local ones that it inherits from, within the size limit that mmengine lacks."""
    contents: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        file = Path(os.path.abspath(waiting.pop()))  # noqa: PTH100 (as mmengine, which follows no links)
        if file not in contents:
            contents[file] = read_bytes(file)
            bases = _base_names(contents[file], file) if file.suffix == ".py" else []
            waiting += [file.parent / base for base in bases if (file.parent / base).is_file()]
    return contents


def _base_names(source: bytes, file: Path) -> list[str]:
    for statement in ast.parse(source, file.name).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "_base_":
            with suppress(ValueError):  # a computed value is left to mmengine
                bases = ast.literal_eval(statement.value)
                return [bases] if isinstance(bases, str) else list(bases)
    return []


def _copy_without_marks(contents: dict[Path, bytes], folder: Path) -> Path:
    """mmengine fails on the byte-order mark that Windows editors write. Returns the first file's copy."""
    copies = [folder / file.relative_to(file.anchor) for file in contents]
    for copy, content in zip(copies, contents.values(), strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content.removeprefix(BOM_UTF8))
    return copies[0]
