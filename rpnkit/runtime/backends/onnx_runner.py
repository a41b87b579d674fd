"""The ONNX file in ONNX Runtime, on the CPU or a CUDA GPU."""

import os
import re
from typing import Any, get_args

import numpy as np

from rpnkit.errors import InputError, RequirementError, require, unknown_name
from rpnkit.files import StrPath
from rpnkit.runtime.backends.dlpack import DeviceArray
from rpnkit.runtime.backends.requirements import check_onnxruntime
from rpnkit.runtime.backends.runner import Feeds, Outputs, Timings, Traits, network_arithmetic, timed
from rpnkit.runtime.cores import cores
from rpnkit.runtime.formats import onnx_file
from rpnkit.spec.model import ModelSpec, Target

OLDEST_FOR_CUDA = "1.25"  # the first whose CUDA provider has the RoiAlign of our opset
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPES: dict[str, np.dtype[Any]] = {
    "tensor(float)": np.dtype(np.float32),
    "tensor(float16)": np.dtype(np.float16),
    "tensor(int32)": np.dtype(np.int32),
    "tensor(uint8)": np.dtype(np.uint8),
}
# How its arena, C++, CUDA, cuBLAS and cuDNN each say it. The exception's type does not tell.
_OUT_OF_MEMORY = re.compile(r"Failed to allocate|Available memory of|bad.alloc|out of memory|ALLOC(ATION)?_FAILED")


class OnnxRunner:
    backend = "onnxruntime"
    stream = 1  # CUDA's legacy default stream; `run` waits for the whole device
    lowering: str | None = None
    max_batch: int | None = None

    def __init__(self, path: StrPath, gpu: int | None, threads: int | None, bodies: Target | None = None) -> None:
        """`bodies` is the target whose bodies run, by default the device's own. `spec.target` stays the file's."""
        self.gpu, self._path = gpu, path
        bodies = _checked_bodies(bodies, gpu)
        self.bodies: Target | None = bodies
        check_available(gpu)
        onnx_file.screen(path)
        self._session, self.spec = _open_with_bodies(path, gpu, threads, bodies)
        self.traits = Traits(
            arithmetic=network_arithmetic(self.spec, on_gpu=gpu is not None),
            keeps_tie_order=True,  # on CUDA too, by `cuda_fixes`
            can_instrument=True,
            can_profile=gpu is None,
        )
        self.input_types = {i.name: _TYPES[i.type] for i in self._session.get_inputs() if i.type in _TYPES}
        self._output_names = [output.name for output in self._session.get_outputs()]
        if set(self.input_types) != set(self.spec.input_names) or set(self.spec.output_names) - {*self._output_names}:
            raise InputError(f"The inputs and outputs of {path} are not those that its metadata says. Export it again.")

    def run(self, feeds: Feeds, timings: Timings | None) -> Outputs:
        try:
            if self.gpu is None:
                with timed(timings, "model"):
                    arrays = self._session.run(self._output_names, feeds)
            else:
                arrays = self._run_on_gpu(feeds, timings)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
            if _is_out_of_memory(error):
                raise MemoryError(
                    f"ONNX Runtime ran out of memory on {shapes}. Use a smaller batch or smaller images, "
                    f"or free some memory. It said: {error}"
                ) from error
            raise InputError(f"ONNX Runtime could not run {self._path} on {shapes}: {error}") from error
        return dict(zip(self._output_names, arrays, strict=True))

    def _run_on_gpu(self, feeds: Feeds, timings: Timings | None) -> Any:
        binding = self._session.io_binding()  # one for each call, so that threads share nothing
        with timed(timings, "copies"):
            for name, array in feeds.items():
                if isinstance(array, DeviceArray):
                    binding.bind_input(name, "cuda", self.gpu, array.dtype.type, array.shape, array.pointer)
                else:
                    binding.bind_cpu_input(name, array)
            binding.synchronize_inputs()
        for name in self._output_names:
            binding.bind_output(name, "cuda", self.gpu)
        with timed(timings, "model"):
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        with timed(timings, "copies"):
            return binding.copy_outputs_to_cpu()

    def close(self) -> None:
        self._session = None


def check_available(gpu: int | None) -> Any:
    """The `onnxruntime` module, or an error with the install line if it has no support for that device."""
    require("onnxruntime", "cpu" if gpu is None else "gpu", "Running an ONNX file")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would report each model that it loads to its maker
    import onnxruntime

    if gpu is not None and _CUDA not in onnxruntime.get_available_providers():
        raise RequirementError(
            f"cuda:{gpu} was asked for, but this ONNX Runtime has no CUDA support. "
            "In rpnkit's folder, run: pip uninstall onnxruntime && pip install '.[gpu]'"
        )
    if gpu is not None and _release(onnxruntime.__version__) < _release(OLDEST_FOR_CUDA):
        raise RequirementError(
            f"onnxruntime-gpu {onnxruntime.__version__} would run RoIAlign on the CPU. Running on cuda:{gpu} needs "
            f"{OLDEST_FOR_CUDA} or later, and so Python 3.11. In rpnkit's folder, run: pip install --upgrade '.[gpu]'"
        )
    if gpu is not None:
        check_onnxruntime(onnxruntime, gpu)
    return onnxruntime


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def _checked_bodies(bodies: Target | None, gpu: int | None) -> Target:
    if bodies is None:
        return "cpu" if gpu is None else "cuda"
    if bodies not in get_args(Target):
        raise InputError(unknown_name("target", str(bodies), get_args(Target)))
    if bodies == "cpu" and gpu is not None:
        raise InputError(f"The CPU's bodies cannot run on cuda:{gpu}. Run them on the CPU, or leave `bodies` out.")
    return bodies


def _open_with_bodies(path: StrPath, gpu: int | None, threads: int | None, bodies: Target) -> tuple[Any, ModelSpec]:
    """The session, and the file's own spec."""
    if bodies == "cpu":
        # Most files call these already, and then ONNX Runtime alone parses them.
        session = _open_session(path, path, gpu, threads)
        spec = onnx_file.spec_from_metadata(session.get_modelmeta().custom_metadata_map, path)
        if spec.target == bodies:
            return session, spec
        del session
    from rpnkit.runtime.formats.bodies import retargeted  # importing onnx_ir would slow the case above

    proto = onnx_file.read_proto(path)
    session = _open_session(retargeted(proto, bodies, path).SerializeToString(), path, gpu, threads)
    return session, onnx_file.spec_of(proto, path)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _open_session(model: StrPath | bytes, path: StrPath, gpu: int | None, threads: int | None) -> Any:
    onnxruntime = check_available(gpu)
    options = onnxruntime.SessionOptions()
    # Its own default, 0, is the machine's physical cores, even where this process is allowed fewer.
    options.intra_op_num_threads = threads or (0 if cores() == os.cpu_count() else cores())
    options.enable_mem_pattern = False  # it keeps a plan for every input shape that it has seen, without bound
    # A 1x1 convolution then sweeps its result once for every 512 channels, not every 128. Older releases ignore this.
    options.add_session_config_entry("mlas.nchwc_pointwise_conv_max_input_channel_batch", "512")
    options.log_severity_level = 4  # a failure comes as an exception too
    providers: list[Any] = [_CPU]
    if gpu is not None:
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
        options.log_severity_level = 2  # why CUDA did not start is only logged
        # The default search times every convolution again at each new photo size.
        providers.insert(0, (_CUDA, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC"}))
    no_gpu = (
        f"ONNX Runtime could not start on cuda:{gpu}. Check the GPU and its driver with nvidia-smi, "
        "and that CUDA and cuDNN are installed, or use --device cpu."
    )
    try:
        session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)
    except Exception as error:
        if _is_out_of_memory(error):
            raise MemoryError(f"ONNX Runtime ran out of memory loading {path}. It said: {error}") from error
        onnx_file.read_proto(path)  # names a truncated file
        if gpu is not None:
            raise RequirementError(f"{no_gpu} It said: {error}") from error
        raise InputError(f"ONNX Runtime cannot load {path}: {error}") from error
    if gpu is not None and _CUDA not in session.get_providers():
        raise RequirementError(no_gpu)
    session.disable_fallback()  # older releases ignore the keyword, and would move to the CPU after a failed run
    return session
