#!/bin/sh
# Install the real Triton Inference Server into .venv-triton, for the slow tests of serving. Linux only.
# NVIDIA's PyTriton wheel holds the server and its Python backend. That backend returns empty outputs with NumPy 2.
set -eu
cd "$(dirname "$0")/.."
environment=.venv-triton

if [ ! -e "$environment/installed" ]; then
    "${PYTHON:-python3}" -m venv "$environment"
    "$environment/bin/pip" install --quiet 'numpy<2' onnxruntime
    "$environment/bin/pip" install --quiet --no-deps nvidia-pytriton==0.7.0
    touch "$environment/installed"
fi
