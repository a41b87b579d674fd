#!/bin/sh
# Install the real Triton Inference Server into .venv-triton, for the slow tests of serving. Linux only.
# NVIDIA's PyTriton wheel holds the server and its Python backend. That backend returns empty outputs with NumPy 2,
# and embeds no Python after 3.13. NumPy 1 has no build after 3.12.
set -eu
cd "$(dirname "$0")/.."
environment=.venv-triton

if [ ! -e "$environment/installed" ]; then
    command -v micromamba > /dev/null || { echo "This needs micromamba: https://mamba.readthedocs.io" >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$PWD/$environment" --channel conda-forge python=3.12 pip
    "$environment/bin/pip" install --quiet 'numpy<2' onnxruntime
    "$environment/bin/pip" install --quiet --no-deps nvidia-pytriton==0.7.0
    touch "$environment/installed"
fi
