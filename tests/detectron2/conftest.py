"""These tests run where detectron2 is installed, which scripts/test_detectron2.sh sees to."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("detectron2") else ["*"]
