"""A CUDA driver and a TensorRT that run on the host, and enforce the rules that the real ones document.

Work on a stream happens only when something waits for it, so a missing wait gives a wrong answer. An "engine" is an
ONNX file, which ONNX Runtime computes. This tests our use of the two libraries, and says nothing about TensorRT itself.
"""

import ctypes
import hashlib
import math
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real_driver

from rpnkit.plugins.profiles import make_profile
from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.sidecar import Sidecar, sidecar_path
from support.models import session

VERSION = "10.9.0.34"
_TYPES = {"tensor(float)": "float32", "tensor(int32)": "int32", "tensor(uint8)": "uint8"}
OK, STATUS = real_driver.CUresult.CUDA_SUCCESS, real_driver.CUresult
CONTEXT, STREAM = 0x4000, 0x5000  # the first of each


def write_engine(onnx_path, plan, lowering="fused", toolkit="tensorrt", device=None, **profile_options):
    content, spec = onnx_path.read_bytes(), read_spec(onnx_path)
    sidecar = Sidecar(
        model=spec,
        onnx_sha256=hashlib.sha256(content).hexdigest(),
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
        self.blocks, self.pinned, self.graphs, self.calls = {}, {}, {}, {}
        self.queues, self.captures, self.gpu_of_stream = {}, {}, {}  # by stream
        self.gpus, self.version, self.retained, self.free_bytes = 1, 13000, 0, 1 << 30
        self._thread, self._counting = threading.local(), threading.Lock()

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

    @property
    def current(self):
        """The GPUs whose contexts this thread has pushed."""
        return vars(self._thread).setdefault("current", [])

    def check_context(self):
        assert self.current, "this thread has no current context"

    def memory(self, address, size, blocks=None):
        blocks = self.blocks if blocks is None else blocks
        found = [start for start, block in blocks.items() if start <= address <= start + len(block) - size]
        assert found, "that memory was not allocated on the GPU, or not pinned"
        return blocks[found[0]][address - found[0] :][:size]

    def enqueue(self, stream, work):
        assert self.gpu_of_stream[stream] == self.current[-1], "the stream belongs to another GPU"
        self.captures.get(stream, self.queues[stream]).append(work)

    def do_cuInit(self, flags): ...

    def do_cuDriverGetVersion(self):
        return self.version

    def do_cuDeviceGet(self, index):
        return real_driver.CUdevice(index) if index < self.gpus else (STATUS.CUDA_ERROR_INVALID_DEVICE, None)

    def do_cuDeviceGetName(self, length, device):
        return b"Fake GPU\0".ljust(length)

    def do_cuDeviceGetAttribute(self, attribute, device):
        return 8 if attribute.name.endswith("MAJOR") else 9

    def do_cuDevicePrimaryCtxRetain(self, device):
        with self._counting:
            self.retained += 1
        return real_driver.CUcontext(CONTEXT + int(device))

    def do_cuDevicePrimaryCtxRelease(self, device):
        with self._counting:
            self.retained -= 1

    def do_cuCtxPushCurrent(self, context):
        assert self.retained
        self.current.append(int(context) - CONTEXT)

    def do_cuCtxPopCurrent(self):
        return real_driver.CUcontext(CONTEXT + self.current.pop())

    def do_cuStreamCreate(self, flags):
        stream = max(self.gpu_of_stream, default=STREAM) + 1
        self.queues[stream], self.gpu_of_stream[stream] = [], self.current[-1]
        return real_driver.CUstream(stream)

    def do_cuStreamDestroy(self, stream):
        assert not self.queues.pop(stream), "work was left on the stream"

    def do_cuStreamSynchronize(self, stream):
        assert stream not in self.captures
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def do_cuMemAlloc(self, size):
        if not 0 < size <= self.free_bytes:
            return STATUS.CUDA_ERROR_OUT_OF_MEMORY if size else STATUS.CUDA_ERROR_INVALID_VALUE, None
        address = max(self.blocks, default=0) + (1 << 32)
        self.blocks[address] = np.full(size, 0xFF, np.uint8)
        return real_driver.CUdeviceptr(address)

    def do_cuMemFree(self, address):
        del self.blocks[address]

    def do_cuMemHostAlloc(self, size, flags):
        block = np.full(size, 0xFF, np.uint8)
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    def do_cuMemFreeHost(self, address):
        self.pinned.pop(address).fill(0xFF)  # which spoils any result that still points into it

    # The real driver also takes pageable host memory, but then it stages the copy, and the host waits.
    def do_cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.enqueue(stream, partial(np.copyto, self.memory(target, size), self.memory(source, size, self.pinned)))

    def do_cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.enqueue(stream, partial(np.copyto, self.memory(target, size, self.pinned), self.memory(source, size)))

    def do_cuMemcpyDtoDAsync(self, target, source, size, stream):
        # An OnGpu array really lies on the host.
        values = self.memory(source, size) if source in self.blocks else host_bytes(source, size)
        self.enqueue(stream, partial(np.copyto, self.memory(target, size), values))

    def do_cuStreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    def do_cuStreamEndCapture(self, stream):
        captured = self.captures.pop(stream)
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
    """A NumPy array that says it is on a GPU. NumPy itself makes the capsule.

    Given the `driver`, it is shared only while its GPU is the current one, as a PyTorch tensor is.
    """

    def __init__(self, array, gpu=0, driver=None):
        self.array, self.gpu, self.driver, self.stream = array, gpu, driver, None

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream=None):
        if self.driver and [0, *self.driver.current][-1] != self.gpu:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        self.stream = stream
        return self.array.__dlpack__()


class ICudaEngine:
    def __init__(self, real, driver, content, profile, capturable):
        self._real, self._driver, self._profile, self._capturable = real, driver, profile, capturable
        self._session, self._contexts = session(content), weakref.WeakSet()
        self._contexts_made, self._room_for_contexts, self._shapes_set, self._compiled = 0, math.inf, 0, []
        self._tensors = {tensor.name: tensor for tensor in self._session.get_outputs() + self._session.get_inputs()}
        self.num_io_tensors, self.device_memory_size_v2 = len(self._tensors), 4096

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return getattr(self._real, _TYPES[self._tensors[name].type])

    def get_tensor_profile_shape(self, name, profile_index):
        bounds = self._profile[name]
        return [self._real.Dims(shape) for shape in (bounds.min, bounds.opt, bounds.max)]

    def create_runtime_config(self):
        return IRuntimeConfig(self._driver)

    def create_execution_context(self, how):
        self._driver.check_context()
        if len(self._contexts) >= self._room_for_contexts:
            return None
        cache = None
        if isinstance(how, IRuntimeConfig):
            how, cache = how._strategy, how._cache
            self._compile(cache(), b"generic")
        assert how == self._real.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts.add(context := IExecutionContext(self, cache))
        self._contexts_made += 1
        return context

    def _compile(self, cache, kernel):
        if kernel not in cache._kernels:
            cache._kernels.add(kernel)
            self._compiled.append(kernel)


class IRuntimeCache:
    def __init__(self, driver):
        self._driver, self._kernels = driver, set()

    def serialize(self):
        return memoryview(b" ".join([b"kernels", *sorted(self._kernels)]))

    def deserialize(self, blob):
        self._driver.check_context()
        title, *kernels = blob.split()
        self._kernels.update(kernels if title == b"kernels" else ())
        return title == b"kernels"


class IRuntimeConfig:
    def __init__(self, driver):
        self._driver = driver

    def create_runtime_cache(self):
        return IRuntimeCache(self._driver)

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)  # the caller must keep it alive
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class IExecutionContext:
    def __init__(self, engine, cache):
        self._engine, self._driver, self._cache = engine, engine._driver, cache
        self._shapes, self._addresses, self._workspace, self._has_run = {}, {}, None, False

    def set_input_shape(self, name, shape):
        assert type(shape) is tuple
        if self._shapes.get(name) != shape:
            self._shapes, self._has_run = self._shapes | {name: shape}, False
            self._engine._shapes_set += 1
        return self._engine._profile[name].holds(shape)

    def get_tensor_shape(self, name):
        batch = next(iter(self._shapes.values()))[0]
        return self._engine._real.Dims(self._shapes.get(name) or (batch, *self._engine._tensors[name].shape[1:]))

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % 256 == 0

    def set_device_memory(self, memory, size):
        assert size >= self._engine.device_memory_size_v2
        self._workspace = memory, size

    def execute_async_v3(self, stream_handle):
        self._driver.check_context()
        if stream_handle in self._driver.captures and not (self._has_run and self._engine._capturable):
            self._driver.captures[stream_handle].append(None)
            return False
        if self._cache:
            self._engine._compile(self._cache(), repr(self._shapes).replace(" ", "").encode())
        self._has_run, me, shapes = True, weakref.ref(self), self._shapes  # a graph does not keep its context alive
        self._driver.enqueue(stream_handle, lambda: me()._compute(shapes))
        return True

    def _compute(self, shapes):
        assert shapes is self._shapes, "the context's shapes changed under work or a graph that depends on them"
        self._driver.memory(*self._workspace)
        names = [name for name in self._engine._tensors if name not in self._shapes]
        arrays = self._engine._session.run(names, {name: self._tensor(name) for name in self._shapes})
        for name, array in zip(names, arrays, strict=True):
            self._tensor(name)[...] = array

    def _tensor(self, name):
        shape = tuple(self.get_tensor_shape(name))
        dtype = np.dtype(self._engine._real.nptype(self._engine.get_tensor_dtype(name)))
        return self._driver.memory(self._addresses[name], dtype.itemsize * math.prod(shape)).view(dtype).reshape(shape)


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
