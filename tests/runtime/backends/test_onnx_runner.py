import onnx
import onnxruntime
import pytest

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime.backends.onnx_runner import OnnxRunner, check_available
from rpnkit.runtime.formats.bodies import serialize_for
from support.cases import assert_same_proposals, hard_case, small_spec
from support.models import exported

CASE = hard_case(small_spec(), "ties")


@pytest.fixture
def opened(monkeypatch):
    """What each new session was given: a path, or a model's bytes."""
    given, real = [], onnxruntime.InferenceSession

    def note(model, *others, **options):
        given.append(model)
        return real(model, *others, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", note)
    return given


@pytest.mark.parametrize("bodies", [None, "cpu", "cuda"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_bodies_that_run_do_not_depend_on_the_files_target(target, bodies, opened, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(serialize_for(exported(CASE.spec), target))
    runner = OnnxRunner(path, None, 1, bodies)
    assert (runner.spec.target, runner.bodies) == (target, bodies or "cpu")
    model = onnx.load_from_string(opened[-1]) if isinstance(opened[-1], bytes) else onnx.load(opened[-1])
    assert model.graph.node[1].op_type == ("SuppressLevels_native" if bodies == "cuda" else "SuppressLevels")
    assert_same_proposals(runner.run(CASE.feeds, None).values(), CASE.expected)


def test_a_cpu_file_on_the_cpu_is_one_bare_session(opened):
    path = exported(CASE.spec)
    opened.clear()
    OnnxRunner(path, None, 1)
    assert opened == [path]


@pytest.mark.parametrize(
    ("gpu", "bodies", "message"), [(None, "cdua", "Did you mean 'cuda'"), (0, "cpu", "cannot run")]
)
def test_bodies_that_cannot_run_are_refused(gpu, bodies, message):
    with pytest.raises(InputError, match=message):
        OnnxRunner(exported(CASE.spec), gpu, 1, bodies)


def test_a_failed_allocation_is_a_memory_error(tmp_path):
    model = onnx.load(exported(CASE.spec))
    greedy = onnx.parser.parse_graph("""
        greedy (int32[N, 2] image_sizes) => (int32[N] counts) {
            batch = Shape <end = 1> (image_sizes)
            petabytes = Constant <value_ints = [1125899906842624]> ()
            shape = Concat <axis = 0> (batch, petabytes)
            zeros = ConstantOfShape <value = int32[1] {0}> (shape)
            last_axis = Constant <value_ints = [1]> ()
            counts = ReduceSum <keepdims = 0> (zeros, last_axis)
        }""")
    model.graph.node[-1].output[-1] = "unused"
    model.graph.node.extend(greedy.node)
    onnx.save(model, tmp_path / "greedy.onnx")
    with pytest.raises(MemoryError, match="Use a smaller batch"):
        OnnxRunner(tmp_path / "greedy.onnx", None, 1).run(CASE.feeds, None)


def test_a_release_whose_cuda_provider_lacks_roi_align_is_refused(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.4")
    with pytest.raises(RequirementError, match=r"needs 1\.25 or later"):
        check_available(0)
    assert check_available(None) is onnxruntime
