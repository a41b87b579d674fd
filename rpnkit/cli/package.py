"""`rpnkit package`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rpnkit.cli import options
from rpnkit.files import resolved


def package(
    model: options.ModelArgument,
    repository: Annotated[Path, Option("--output", "-o", metavar="REPOSITORY", help="The repository's folder.")],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The served model's name.  [default: the file's stem]")
    ] = None,
    max_batch: Annotated[
        int | None,
        Option("--max-batch", metavar="N", min=1, help="The server's largest batch.  [default: the engine's, or 8]"),
    ] = None,
    target: options.Target = None,
) -> None:
    """Write a model repository for Triton Inference Server."""
    import shlex

    from rpnkit.runtime.serving.repository import write_repository

    written = write_repository(model, repository, name=name, max_batch=max_batch, target=target)
    device = {"cpu": "the server's CPU (--target cuda is for a GPU)", "cuda": "the server's GPUs"}[written.target]
    print(f"Wrote {written.folder}, for batches of up to {written.max_batch} on {device}.", *written.notes, sep="\n")
    print(f"Serve it with: tritonserver --model-repository={shlex.quote(str(resolved(repository)))}")
