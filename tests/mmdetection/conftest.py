"""These tests run where mmdetection is installed, which scripts/test_mmdetection.sh sees to."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("mmdet") else ["*"]
