#!/bin/sh
# Run tests/detectron2 against the real detectron2, in an environment of its own. Arguments go to pytest.
# conda-forge's CPU build brings torch 2.10 and no triton, so this also tests rpnkit's lower bounds.
set -eu
cd "$(dirname "$0")/.."
environment=.venv-detectron2

if [ ! -x "$environment/bin/python" ]; then
    command -v micromamba > /dev/null || { echo "This needs micromamba: https://mamba.readthedocs.io" >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$PWD/$environment" --channel conda-forge \
        python=3.12 'detectron2=0.6=cpu*' pytorch=2.10 torchvision=0.25 pip
fi
"$environment/bin/python" -m pip install --quiet --editable '.[cpu,export]' hypothesis pytest
exec "$environment/bin/python" -m pytest tests/detectron2 "$@"
