import hashlib
import json
import re
import subprocess
import sys

import pytest
import torch

from rpnkit import runtime
from rpnkit.errors import InputError, RequirementError, RpnkitError
from rpnkit.frameworks import load_source
from support.cases import small_spec
from support.comparing import assert_match, from_runtime, through_the_reference
from support.tiny import noise, predict, tiny
from tests.cli.running import rpnkit
from tests.docs_blocks import code_blocks

FILES = {
    "spec.json": json.dumps(small_spec().to_dict()),
    "benchmark.yaml": "MODEL:\n  RPN:\n    PRE_NMS_TOP_N_TEST: 500\n    USE_FPN: false\n",
    "detectron2.yaml": "VERSION: 2\nMODEL:\n  RPN:\n    PRE_NMS_TOPK_TEST: 500\n",
    "my_parts.py": "from support.tiny import tiny",
    "my models.py": """
from my_parts import tiny
ready = tiny()
def detector(): return tiny()
def broken(): return 1 / 0
def nothing(): pass
def classifier(): return ready.backbone
def needs(classes): pass
def retinanet():
    from torchvision.models.detection import RetinaNet
    return RetinaNet(ready.backbone, 2)
""",
    "names.txt": "cat\ndog\nbird\n",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    torch.save(tiny(seed=1).state_dict(), tmp_path / "best.pth")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


def test_a_spec_or_config_gives_its_post_processor_without_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from rpnkit.frameworks import load_source\n"
        "for name in ('spec.json', 'detectron2.yaml'):\n"
        "    spec = load_source(name, overrides={'nms_thresh': '0.25'}).spec\n"
        "    print(spec.kind, spec.proposals.dialect, spec.proposals.nms_thresh)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["postprocessor torchvision 0.25", "postprocessor detectron2 0.25"]


@pytest.mark.parametrize("name", ["my models.py:detector", "my_parts:tiny"])
def test_a_function_takes_weights_settings_and_class_names_and_assumes_nothing(name):
    source = load_source(name, "best.pth", {"box_nms_thresh": "0.2"}, "names.txt")
    assert (source.spec.class_names, source.spec.assumed) == (("cat", "dog", "bird"), {})
    assert source.exportable.spec == source.spec
    assert_match([through_the_reference(source, noise())], predict(tiny(seed=1, box_nms_thresh=0.2), [noise()]))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("absent.yaml", {}, "There is no file absent.yaml"),
        (".", {}, ". is a folder"),
        ("best.pth", {}, "is a checkpoint, which holds no architecture"),
        ("my models.py", {}, "my models.py:function"),
        ("my models.py:detector", {"weights": "DEFAULT"}, "is for a SOURCE of the form torchvision:NAME"),
        ("my models.py:detector", {"weights_key": "ema"}, "Add --weights FILE"),
        ("my models.py:retinanet", {}, "RetinaNet is a one-stage detector. rpnkit takes two-stage"),
        ("absent.py:model", {}, "There is no file absent.py"),
        ("absent:model", {}, "No module named 'absent'"),
        ("my models.py:detecter", {}, "Did you mean 'detector'"),
        ("my models.py:ready", {}, "is a FasterRCNN. Name a function"),
        ("my models.py:broken", {}, "models.py:5: division by zero"),
        ("my models.py:needs", {}, "missing 1 required positional argument"),
        ("my models.py:nothing", {}, "returned NoneType"),
        ("my models.py:classifier", {}, "rpnkit.export.Proposals(spec)"),
        ("my models.py:detector", {"weights": "absent.pth"}, "absent.pth is not a file"),
        ("my models.py:detector", {"proposals_only": True, "class_names": "names.txt"}, "have no classes"),
        ("spec.json", {"weights": "best.pth"}, "spec.json is a spec"),
        ("spec.json", {"weights": "best.pth", "random_weights": True}, "exclude each other"),
        ("torchvision:maskrcnn_resnet50_fpn", {}, "has no weights"),
        ("torchvision:maskrcnn_resnet50", {"weights": "best.pth"}, "Did you mean 'maskrcnn_resnet50_fpn'"),
        ("torchvision:retinanet_resnet50_fpn", {"weights": "best.pth"}, "one-stage"),
        ("torchvision:fasterrcnn_mobilenet_v3_large_fpn", {"weights": "best.pth"}, "does not fit the model"),
    ],
)
def test_a_wrong_source_is_explained(source, options, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        load_source(source, **options)


def test_the_spec_says_which_file_and_which_of_its_sets_the_weights_are(folder):
    torch.save({"model": tiny().state_dict(), "model_ema": tiny(seed=1).state_dict()}, "both.pth")
    (note,) = load_source("my_parts:tiny", "both.pth").notes
    assert note == "Took the weights under 'model' in both.pth. For another set, give --weights-key model_ema."
    source = load_source("my_parts:tiny", "both.pth", weights_key="model_ema")
    digest = hashlib.sha256((folder / "both.pth").read_bytes()).hexdigest()
    assert source.spec.checkpoint.to_dict() == {"name": "both.pth", "sha256": digest, "key": "model_ema"}
    assert_match([through_the_reference(source, noise())], predict(tiny(seed=1), [noise()]))


def test_a_python_file_with_weights_and_no_function_is_told_to_name_one():
    with pytest.raises(RpnkitError, match=r"my models.py:function"):
        load_source("my models.py", "best.pth")


def test_a_detectron2_model_needs_detectron2(monkeypatch):
    monkeypatch.setitem(sys.modules, "detectron2", None)
    with pytest.raises(RequirementError, match="needs detectron2"):
        load_source("detectron2.yaml", "best.pth")


@pytest.fixture
def own_network(folder):
    (example,) = (block for block in code_blocks("detectors.md", "python") if "Proposals" in block)
    (folder / "my_rpn.py").write_text(example)
    (folder / "rpn.yaml").write_text(FILES["benchmark.yaml"])
    torch.manual_seed(0)
    torch.save(load_source("my_rpn.py:MyProposer").exportable.state_dict(), "rpn.pth")
    return "my_rpn.py:MyProposer"


def test_your_own_network_proposes_in_eager_mode_and_takes_no_settings(own_network):
    source = load_source(own_network, "rpn.pth")
    assert (source.spec.kind, source.spec.proposals.dialect) == ("proposer", "maskrcnn-benchmark")
    assert source.inputs(noise())["images"].shape[:2] == (1, 3) and len(source.detect(noise())) > 10
    with pytest.raises(InputError, match="--set nms_thresh does not apply to your own network"):
        load_source(own_network, overrides={"nms_thresh": 0.5})


@pytest.mark.slow
def test_the_manuals_own_network_exports_whole(own_network):
    result = rpnkit("export", own_network, "--weights", "rpn.pth", "-o", "rpn.onnx")
    assert result.status == 0, result.err
    source, photos = load_source(own_network, "rpn.pth"), [noise(), noise(150, 97)]
    with runtime.load("rpn.onnx") as model:
        assert_match([from_runtime(d) for d in model.detect(photos)], [from_runtime(source.detect(p)) for p in photos])
