#!/bin/sh
# Run tests/mmdetection against the real mmdetection, in an environment of its own. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
environment=.venv-mmdetection

if [ ! -x "$environment/bin/python" ]; then
    command -v micromamba > /dev/null || { echo "This needs micromamba: https://mamba.readthedocs.io" >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$PWD/$environment" --channel conda-forge \
        python=3.11 'mmcv=2.2.0=cpu_py311*_10' mmdet=3.3.0 'pytorch=2.10=cpu*' torchvision=0.25 pip
fi
# mmdetection 3.3 refuses the only mmcv that is built for a current torch. Its users raise this bound too.
sed -i.released "s/^mmcv_maximum_version = .*/mmcv_maximum_version = '2.3.0'/" \
    "$environment/lib/python3.11/site-packages/mmdet/__init__.py"
"$environment/bin/python" -m pip install --quiet --editable '.[cpu,export]' hypothesis pytest
exec "$environment/bin/python" -m pytest tests/mmdetection "$@"
