"""The HTML report, as headless Chromium lays it out."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from rpnkit.evaluate.accuracy.findings import AccuracyReport
from rpnkit.evaluate.parity.findings import Difference
from rpnkit.report.schema import Report
from rpnkit.report.writing import to_html
from support.cases import ROOT, missing
from tests.cli.running import rpnkit
from tests.cli.small import QUICK, fill_folder
from tests.runtime.specs import detector_spec

AWKWARD = "<img src=x onerror='document.title=1'> \"é\" & {{7*7}} $(id) " + "long" * 20
WIDTHS = (360, 1280)
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --hide-scrollbars --dump-dom"
# A frame, because a headless window cannot be as narrow as a phone.
LOOK = """<script>onload = () => { document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    title: page.title, text: page.body.innerText, sections: [...page.querySelectorAll("main > *")].map(e => e.id),
    tags: [...new Set([...page.querySelectorAll("*")].map(e => e.localName))],
    links: [...page.querySelectorAll("[href], [src]")].map(e => e.getAttribute("href") ?? e.getAttribute("src")),
    overflow: Math.max(...[...page.querySelectorAll("html, .scroll")].map(e => e.scrollWidth - e.clientWidth)),
    command: page.querySelector("#command").textContent,
    drawn: Object.fromEntries(
      [".photo image", "rect.expected", "rect.found", "rect.mismatch", ".ridge rect", ".track i", ".plot circle"]
        .map(s => [s, [...page.querySelectorAll(s)].filter(e => e.getBoundingClientRect().width).length])),
  }))) }</script>"""


def look_at(page, folder):
    """What the browser shows at each width."""
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        missing("needs chromium on PATH")
    frames = "".join(f'<iframe width={width} srcdoc="{html.escape(page)}"></iframe>' for width in WIDTHS)
    (folder / "frames.html").write_text(f"<meta charset=utf-8>{frames}{LOOK}", encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}"]
    done = subprocess.run([*command, (folder / "frames.html").as_uri()], capture_output=True, timeout=180, check=True)
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout.decode(), re.S)[1]))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The command line and the report of a run that passes, and of one that fails, on awkwardly named files."""
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reports"))
        patch.setattr("rpnkit.plugins.toolkit.find_spec", lambda name: None)
        patch.setattr(
            "rpnkit.report.writing.to_html", lambda report: found.setdefault(report.passed, report) and to_html(report)
        )
        fill_folder()
        data = Path("heads.npz").rename(f"{AWKWARD}.npz")
        command = ["deploy", "rpn.onnx", "--data", data, "-o", AWKWARD, *QUICK, "--batch-size", 2]
        assert rpnkit(*command).status == 0
        assert rpnkit(*command, "--reference", "spec.json", "--set", "nms_thresh=0.3").status == 1
    return ["rpnkit", *map(str, command)], found[True], found[False]


def assert_plain_and_fitting(view):
    assert view["overflow"] == 0 and not {"img", "script"} & set(view["tags"])
    assert all(link.startswith(("#", "data:")) for link in view["links"])


def test_a_passing_page_has_every_part_in_order_and_keeps_names_as_text(reports, tmp_path):
    command, report, _ = reports
    for view in look_at(to_html(report).decode(), tmp_path):
        assert_plain_and_fitting(view)
        assert view["sections"] == [
            *("verdict", "parity", "pictures", "latency", "time-by-stage", "throughput", "accuracy"),
            *("steps", "model", "environment"),
        ]
        assert view["title"].startswith("Passed") and f"{AWKWARD}.npz[0]" in view["text"]
        assert shlex.split(view["command"]) == command
        assert re.search(r"candidates\s+agrees\s+\S+\s+0.001\s+px", view["text"])
        assert re.search(r"build fused engine\s+not run\s+Building an engine needs TensorRT", view["text"])
        assert [name for name, count in view["drawn"].items() if not count] == ["rect.mismatch"]


def test_a_failing_page_marks_the_mismatches_and_shows_a_detector_s_parts(reports, tmp_path):
    report = reports[2]
    (model,), pictures = report.models, reports[2].models[0].parity.pictures
    named = Difference(kind="missing", reason="Why.", row=0, box=(1, 1, 9, 9), score=0.5, label=2)
    picture = pictures[0].model_copy(update={"image": pictures[0].image.model_copy(update={"differences": (named,)})})
    spec = detector_spec().replace(class_names=["a", f"class {AWKWARD}", "c"], assumed={"min_size": "96"})
    parity = model.parity.model_copy(update={"pictures": (picture, *pictures[1:])})
    accuracy = AccuracyReport.from_dict(
        {"bbox": {"AP": 0.25, "APs": None}, "reference": {"bbox": {"AP": 0.5}}, "images": 3, "max_drop": 0.001}
    )
    changed = {"models": [model.model_copy(update={"spec": spec, "parity": parity})], "accuracy": accuracy}
    for view in look_at(to_html(report.model_copy(update=changed)).decode(), tmp_path):
        assert_plain_and_fitting(view)
        text = view["text"]
        assert view["title"].startswith("Failed") and view["drawn"]["rect.mismatch"] > 1
        assert re.search(r"suppression\s+diverges", text) and re.search(r"Latency\s+not run", text)
        assert f"class {AWKWARD}. The reference's row 0" in text and re.search(r"min_size\s+96", text)
        assert re.search(r"bbox AP\s+0.2500\s+0.5000\s+-0.2500", text)


def test_the_headline_has_the_conditions_of_a_pass_and_no_ratio_that_is_noise(reports):
    def header(noise, **changes):
        (model,), (theirs,) = reports[1].models, reports[1].pytorch
        timing = model.latency[0].replace(speedup=5.5, noise=noise)
        spec = model.spec.replace(checkpoint={"name": "best.pth", "sha256": "ab12"})
        models = [model.model_copy(update={"latency": [timing], "spec": spec})]
        report = reports[1].model_copy(update={"models": models, "pytorch": [theirs.replace(noise=0)]} | changes)
        return re.search("<header.*</header>", to_html(report).decode(), re.S)[0]

    assert "5.5\N{MULTIPLICATION SIGN}" in header(0.02) and "PyTorch&#39;s speed" not in header(1.14)
    assert "<h1>Passed</h1>" in header(0) and "best.pth, SHA-256 ab12" in header(0)
    assert "<h1>Passed, only for the assumed settings</h1>" in header(0, assumed={"min_size": "800"})


@pytest.mark.parametrize("name", ["detector", "postprocessor"])
def test_a_report_of_format_1_opens_whole(name):
    stored = json.loads((ROOT / f"tests/data/format_1/{name}_report.json").read_text())
    report = Report.from_dict(stored)
    assert (report.format_version, report.verdict) == (1, stored["verdict"]) and b"<h1>Passed" in to_html(report)
    assert report.models[0].latency[0].samples_ms == stored["models"][0]["latency"][0]["samples_ms"]


def test_the_json_reads_back_and_the_manual_names_its_keys(reports):
    data = json.loads(reports[1].to_json())
    assert Report.from_dict(data).to_dict() == data
    model, manual = data["models"][0], (ROOT / "docs/reports.md").read_text(encoding="utf-8")
    keys = [*data, *data["environment"], *data["steps"][0], *model, *model["workload"], *model["latency"][0]]
    assert [key for key in keys if f"`{key}`" not in manual] == []
