"""The gate's rule, on reports whose times are written here."""

import json

import pytest

from rpnkit.errors import InputError
from rpnkit.evaluate.speed.latency import Timing
from rpnkit.report.baseline import Baseline, gate_verdict
from rpnkit.report.environment import Environment
from rpnkit.report.schema import ModelReport, Report, Workload
from rpnkit.report.text import latency_sentence
from support.cases import ROOT
from tests.runtime.specs import detector_spec

MACHINE = Environment(cpu="A CPU", cores=4, gpu="A GPU", system="Linux", python="3.11", packages={})
WORK = Workload(inputs=["a"], made_up=False, photo_size=(48, 64), shapes={"images": (1, 3, 96, 128)}, threads=1)
SPEC = detector_spec()


def entry(p50_ms=10, name="model.onnx", **changes):
    fields = {"device": "cpu", "batch": 1, "runs": 9, "noise": 0.01, "machine_speed": 1000} | changes
    timing = Timing(p50_ms=p50_ms, p99_ms=p50_ms, images_per_second=1, **fields)
    file = {"name": name, "file": name, "size": 1, "sha256": "", "backend": "onnxruntime", "lowering": None}
    return ModelReport(device=timing.device, spec=SPEC, workload=WORK, latency=[timing], **file)


@pytest.fixture
def saved(tmp_path):
    def save(*entries, encoding="utf-8", edit=lambda data: data):
        report = Report(kind="bench", passed=True, verdict="", models=list(entries), environment=MACHINE)
        (tmp_path / "old.json").write_text(json.dumps(edit(report.to_dict())), encoding=encoding)
        return Baseline.read(tmp_path / "old.json")

    return save


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        (entry(), entry(3), "Nothing is slower"),
        (entry(), entry(10.4), "Nothing is slower"),
        (entry(), entry(10.6), "6% slower"),
        (entry(noise=0.1), entry(11.9, noise=0.1), "Nothing is slower"),
        (entry(noise=0.1), entry(12.9, noise=0.2), "too noisy"),
        (entry(noise=0.1), entry(13.1, noise=0.2), "31% slower"),
        (entry(287, noise=1.14), entry(287, noise=0.45), "too noisy"),
        (entry(287, noise=1.14), entry(100, noise=0.45), "Nothing is slower"),  # however the noise fell
        (entry(), entry(12, machine_speed=800), "Nothing is slower"),
        (entry(), entry(20, machine_speed=500), "too noisy"),  # the whole machine is at half speed
        (entry(), entry(22, machine_speed=500), "120% slower"),
        (entry(), entry(10.4, machine_speed=2000), "Nothing is slower"),
        (entry(device="cuda:0"), entry(20, device="cuda:0", machine_speed=500), "100% slower"),
    ],
)
def test_a_slowdown_fails_and_so_does_noise_that_could_hide_one(saved, old, new, outcome):
    (row,) = saved(old).compare(new)
    assert outcome in gate_verdict([row]) and row.passed == (outcome == "Nothing is slower")


@pytest.mark.parametrize("name", ["detector", "postprocessor"])
def test_a_report_of_format_1_still_gates(name):
    baseline = Baseline.read(ROOT / f"tests/data/format_1/{name}_report.json")
    old = baseline.models[0].latency[0]
    now = (entry(old.p50_ms * factor, machine_speed=old.machine_speed) for factor in (0.5, 5))
    assert [baseline.compare(model)[0].passed for model in now] == [True, False]


@pytest.mark.parametrize(("speedup", "noise", "shown"), [(5.5, 0.1, True), (5.5, 1.14, False), (1.1, 0.15, False)])
def test_a_ratio_is_stated_only_where_the_noise_supports_it(speedup, noise, shown):
    sentence = latency_sentence(entry(speedup=speedup, noise=noise), entry().latency)
    assert (f"{speedup}x" in sentence) == shown != ("noise" in sentence)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"machine": MACHINE.replace(cpu="Another")}, "hardware is A CPU"),
        ({"machine": MACHINE.replace(cores=2)}, "hardware"),
        ({"machine": MACHINE.replace(gpu="Another")}, "hardware"),
        ({"device": "cpu"}, "device is cuda"),
        ({"spec": SPEC.replace(precision="fp16")}, "precision is fp32, and this run's is fp16"),
        ({"workload": WORK.replace(shapes={"images": (1, 3, 96, 160)})}, "input shape is images:1x3x96x128"),
        ({"workload": WORK.replace(photo_size=(480, 640))}, "photo size is 48x64"),
        ({"workload": WORK.replace(threads=2)}, "thread count"),
        ({"workload": WORK.replace(made_up=True)}, "made up"),
        ({"batches": [8]}, "batch sizes"),
        ({"path": "model.plan"}, "no timings for model.plan"),
    ],
)
def test_other_conditions_are_refused(saved, change, cause):
    baseline = saved(entry(device="cuda:0"))
    same = {"path": "new.onnx", "device": "cuda:1", "spec": SPEC, "workload": WORK, "batches": [1, 2]}
    baseline.check(**same, machine=MACHINE.replace(packages={"onnxruntime": "9"}))
    with pytest.raises(InputError, match=cause):
        baseline.check(**same | {"machine": MACHINE} | change)


def test_several_models_are_matched_by_name(saved):
    baseline = saved(entry(1, "a.onnx"), entry(2, "x/b.onnx"), entry(3, "y/b.onnx"))
    assert [baseline.compare(entry(1, name))[0].baseline_ms for name in ("y/b.onnx", "new/a.onnx")] == [3, 1]
    with pytest.raises(InputError, match=r"no timings for c\.onnx"):
        baseline.compare(entry(1, "c.onnx"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_saved_on_windows_is_read(saved, encoding):
    assert saved(entry(), encoding=encoding).models[0].latency[0].p50_ms == 10


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data | {"format_version": 3}, "reads versions 1 to 2"),
        (lambda data: [], "not a JSON report"),
        (lambda data: data | {"models": [data["models"][0] | {"latency": []}]}, "no timings"),
        (lambda data: json.loads(json.dumps(data).replace('"p50_ms": 10.0', '"p50_ms": NaN')), "p50_ms"),
    ],
)
def test_a_file_that_is_no_baseline_is_refused(saved, edit, cause):
    with pytest.raises(InputError, match=cause):
        saved(entry(), edit=edit)
