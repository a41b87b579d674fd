"""A CUDA driver and a TensorRT that run on the host, and enforce the rules that the real ones document.

Work on a stream happens only when something waits for it, so a missing wait gives a wrong answer. An "engine" is an
ONNX file, which ONNX Runtime computes. This tests our use of the two libraries, and says nothing about TensorRT itself.
"""

import ctypes
import hashlib
import math
import threading
import weakref
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real_driver

from rpnkit.plugins.profiles import make_profile
from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.sidecar import Sidecar, sidecar_path
from support.models import session

VERSION = "10.9.0.34"
OK, STATUS = real_driver.CUresult.CUDA_SUCCESS, real_driver.CUresult
STREAM = 0x5000


def write_engine(onnx_path, plan, lowering="fused", toolkit="tensorrt", **profile_options):
    content, spec = onnx_path.read_bytes(), read_spec(onnx_path)
    sidecar = Sidecar(
        model=spec,
        lowering=lowering,
        size=len(content),
        sha256=hashlib.sha256(content).hexdigest(),
        toolkit=toolkit,
        tensorrt_version=VERSION,
        gpu="Other GPU",
        profile=make_profile(spec, **profile_options),
    )
    plan.write_bytes(content)
    sidecar_path(plan).write_text(sidecar.model_dump_json())
    return sidecar


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Driver:
    """Stands in for `cuda.bindings.driver`, with its enums and handle types."""

    def __init__(self):
        self.blocks, self.queue, self.graphs, self.calls = {}, [], {}, {}
        self.captured, self.retained, self.free_bytes = None, 0, 1 << 30
        self.thread = threading.local()

    def __getattr__(self, name):
        real = getattr(real_driver, name)
        if not name.startswith("cu"):
            return real

        def function(*arguments):
            self.calls[name] = arguments
            if name.startswith(("cuMem", "cuStream", "cuGraph")):
                self.check_context()
            result = getattr(self, f"do_{name}")(*arguments)
            return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

        return function

    def check_context(self):
        assert getattr(self.thread, "depth", 0) > 0, "this thread has no current context"

    def memory(self, address, size):
        [start] = [start for start, block in self.blocks.items() if start <= address <= start + len(block) - size]
        return self.blocks[start][address - start :][:size]

    def enqueue(self, stream, work):
        assert stream == STREAM
        (self.queue if self.captured is None else self.captured).append(work)

    def do_cuInit(self, flags): ...

    def do_cuDriverGetVersion(self):
        return 12040

    def do_cuDeviceGet(self, index):
        return (STATUS.CUDA_ERROR_INVALID_DEVICE, None) if index else real_driver.CUdevice(0)

    def do_cuDeviceGetName(self, length, device):
        return b"Fake GPU\0".ljust(length)

    def do_cuDeviceGetAttribute(self, attribute, device):
        return 8 if attribute.name.endswith("MAJOR") else 9

    def do_cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return real_driver.CUcontext(0x4000)

    def do_cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def do_cuCtxPushCurrent(self, context):
        assert self.retained
        self.thread.depth = getattr(self.thread, "depth", 0) + 1

    def do_cuCtxPopCurrent(self):
        self.thread.depth -= 1
        return real_driver.CUcontext(0x4000)

    def do_cuStreamCreate(self, flags):
        return real_driver.CUstream(STREAM)

    def do_cuStreamDestroy(self, stream): ...

    def do_cuStreamSynchronize(self, stream):
        assert self.captured is None
        while self.queue:
            self.queue.pop(0)()

    def do_cuMemAlloc(self, size):
        if not 0 < size <= self.free_bytes:
            return STATUS.CUDA_ERROR_OUT_OF_MEMORY if size else STATUS.CUDA_ERROR_INVALID_VALUE, None
        address = max(self.blocks, default=0) + (1 << 32)
        self.blocks[address] = np.full(size, 0xFF, np.uint8)
        return real_driver.CUdeviceptr(address)

    def do_cuMemFree(self, address):
        del self.blocks[address]

    def do_cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.enqueue(stream, lambda: np.copyto(self.memory(target, size), host_bytes(source, size)))

    do_cuMemcpyDtoDAsync = do_cuMemcpyHtoDAsync  # an OnGpu array really lies on the host

    def do_cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.enqueue(stream, lambda: np.copyto(host_bytes(target, size), self.memory(source, size)))

    def do_cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def do_cuStreamEndCapture(self, stream):
        captured, self.captured = self.captured, None
        return (STATUS.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None) if None in captured else self._graph(captured)

    def do_cuGraphInstantiate(self, graph, flags):
        return self._graph(self.graphs[int(graph)], real_driver.CUgraphExec)

    def do_cuGraphLaunch(self, graph, stream):
        for work in self.graphs[int(graph)]:
            self.enqueue(stream, work)

    def do_cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    do_cuGraphExecDestroy = do_cuGraphDestroy

    def _graph(self, work, kind=real_driver.CUgraph):
        handle = max(self.graphs, default=0) + 1
        self.graphs[handle] = work
        return kind(handle)


class OnGpu:
    """A NumPy array that says it is on a GPU. NumPy itself makes the capsule."""

    def __init__(self, array, gpu=0):
        self.array, self.gpu, self.stream = array, gpu, None

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream=None):
        self.stream = stream
        return self.array.__dlpack__()


class ICudaEngine:
    def __init__(self, real, driver, content, profile, capturable):
        self._real, self._driver, self._profile, self._capturable = real, driver, profile, capturable
        self._session, self._contexts = session(content), weakref.WeakSet()
        self._tensors = {tensor.name: tensor for tensor in self._session.get_outputs() + self._session.get_inputs()}
        self.num_io_tensors, self.device_memory_size_v2 = len(self._tensors), 4096

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._real.int32 if "int32" in self._tensors[name].type else self._real.float32

    def get_tensor_profile_shape(self, name, profile_index):
        bounds = self._profile[name]
        return [self._real.Dims(shape) for shape in (bounds.min, bounds.opt, bounds.max)]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, how):
        self._driver.check_context()
        if isinstance(how, IRuntimeConfig):
            assert how._cache() is not None
            how = how._strategy
        assert how == self._real.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts.add(context := IExecutionContext(self))
        return context


class IRuntimeConfig:
    def create_runtime_cache(self):
        return set()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._driver = engine, engine._driver
        self._shapes, self._addresses, self._workspace, self._has_run = {}, {}, None, False

    def set_input_shape(self, name, shape):
        assert type(shape) is tuple and not self._has_run
        self._shapes[name] = shape
        return self._engine._profile[name].holds(shape)

    def get_tensor_shape(self, name):
        sides = self._shapes.get(name) or (self._shapes["image_sizes"][0], *self._engine._tensors[name].shape[1:])
        return self._engine._real.Dims(sides)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % 256 == 0

    def set_device_memory(self, memory, size):
        assert size >= self._engine.device_memory_size_v2
        self._workspace = memory, size

    def execute_async_v3(self, stream_handle):
        self._driver.check_context()
        if self._driver.captured is not None and not (self._has_run and self._engine._capturable):
            self._driver.captured.append(None)
            return False
        self._has_run, me = True, weakref.ref(self)  # a graph does not keep its context alive
        self._driver.enqueue(stream_handle, lambda: me()._compute())
        return True

    def _compute(self):
        self._driver.memory(*self._workspace)
        names = [name for name in self._engine._tensors if name not in self._shapes]
        arrays = self._engine._session.run(names, {name: self._tensor(name) for name in self._shapes})
        for name, array in zip(names, arrays, strict=True):
            self._tensor(name)[...] = array

    def _tensor(self, name):
        shape, dtype = (
            tuple(self.get_tensor_shape(name)),
            self._engine._real.nptype(self._engine.get_tensor_dtype(name)),
        )
        return self._driver.memory(self._addresses[name], 4 * math.prod(shape)).view(dtype).reshape(shape)


def tensorrt_like(real, driver, profile, capturable=True, loads=True):
    """A module with `real`'s enums and `Dims`, and the fakes above."""

    def deserialize(content):
        driver.check_context()
        module.engine = ICudaEngine(real, driver, content, profile, capturable) if loads else None
        return module.engine

    module = type(real)("fake_tensorrt")
    vars(module).update(
        {name: getattr(real, name) for name in ("Logger", "nptype", "ExecutionContextAllocationStrategy")},
        __version__=VERSION,
        __spec__=real.__spec__,
        init_libnvinfer_plugins=lambda logger, namespace: True,
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=deserialize),
    )
    return module
