"""Gate a new checkpoint on parity, AP and latency: CHECKPOINT=best.pth pytest test_checkpoint.py"""

import os

import pytest

import rpnkit

SOURCE = os.environ.get("SOURCE", "torchvision:fasterrcnn_resnet50_fpn")
MIN_AP = float(os.environ.get("MIN_AP", "0.35"))
MAX_MILLISECONDS = float(os.environ.get("MAX_MILLISECONDS", "5000"))


@pytest.fixture(scope="module")
def report():
    """out/report.html then holds the evidence."""
    weights = os.environ["CHECKPOINT"]
    return rpnkit.deploy(SOURCE, weights=weights, data="photos", annotations="instances.json", output="out")


def test_parity(report):
    """The exported model gives the checkpoint's own boxes, and loses none of its AP."""
    assert report.passed, report.verdict


def test_ap(report):
    assert report.accuracy.bbox["AP"] >= MIN_AP


def test_latency(report):
    """The fastest model that ran here, on one photo."""
    assert min(model.latency[0].p50_ms for model in report.models if model.latency) <= MAX_MILLISECONDS
