"""An engine in TensorRT or TensorRT-RTX.

All device memory is allocated at load, for the profile's largest shapes. Each input shape gets an execution context of
its own, since changing a context's shapes is slow and would void its CUDA graph. They take turns on that one memory.
"""

import math
import threading
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from rpnkit.errors import InputError, RequirementError
from rpnkit.files import StrPath
from rpnkit.runtime.backends import cuda, engine_file
from rpnkit.runtime.backends.dlpack import DeviceArray
from rpnkit.runtime.backends.runner import Feeds, Outputs, Timings, Traits, network_arithmetic, timed
from rpnkit.runtime.formats.sidecar import read_engine

MAX_CONTEXTS = 32  # photos of common proportions pad to fewer shapes than this
_ALIGNMENT = 256

Shapes = dict[str, tuple[int, ...]]


@dataclass
class _Context:
    """One set of input shapes, ready to run. Its outputs lie together, so that one copy fetches them all."""

    execution: Any
    outputs: dict[str, tuple[int, tuple[int, ...]]]  # offset and shape
    output_bytes: int
    runs: int = 0
    graph: Any = None

    def close(self) -> None:
        if self.graph is not None:
            cuda.call("cuGraphExecDestroy", self.graph)
        self.execution = self.graph = None


class EngineRunner:
    backend = "tensorrt"

    def __init__(self, path: StrPath, gpu: int) -> None:
        content, sidecar = read_engine(path)
        self._trt = engine_file.tensorrt_for(path, sidecar)
        found = cuda.find_gpu(gpu)
        self.spec, self._profile, self._path = sidecar.model, sidecar.profile, path
        self.gpu: int | None = gpu
        self.lowering: str | None = sidecar.lowering
        self.max_batch: int | None = sidecar.max_batch
        self.traits = Traits(
            arithmetic=network_arithmetic(self.spec, on_gpu=True),
            keeps_tie_order=self.lowering == "fused",  # TensorRT's own TopK and NMS promise no order
            can_instrument=False,
            can_profile=False,
        )
        self._lock = threading.Lock()
        self._contexts: OrderedDict[tuple[tuple[int, ...], ...], _Context] = OrderedDict()
        self._runtime = self._engine = self._config = self._kernel_cache = None
        self._stream, self._closed = cuda.Stream(gpu), False
        self.stream = self._stream.handle
        try:
            with self._stream.current():
                self._runtime, self._engine = engine_file.deserialize(self._trt, content, path, sidecar, found)
                self._set_up(self._engine, compiles_on_load=sidecar.toolkit == "tensorrt_rtx")
        except BaseException:
            self.close()
            raise

    def _set_up(self, engine: Any, compiles_on_load: bool) -> None:
        types = {n: np.dtype(self._trt.nptype(engine.get_tensor_dtype(n))) for n in engine_file.tensor_names(engine)}
        self.input_types = {name: types.pop(name) for name in self.spec.input_names}
        self._output_types = types
        self._config = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if compiles_on_load:  # the contexts share one cache, or each would compile every kernel again
            strategy, config = self._config, engine.create_runtime_config()
            self._config, self._kernel_cache = config, config.create_runtime_cache()
            config.set_execution_context_allocation_strategy(strategy)
            config.set_runtime_cache(self._kernel_cache)
        largest = {name: tuple(engine.get_tensor_profile_shape(name, 0)[2]) for name in self.input_types}
        self._workspace_bytes = engine.device_memory_size_v2
        self._workspace = self._stream.allocate(self._workspace_bytes)
        self._inputs = {
            n: self._stream.allocate(math.prod(largest[n]) * t.itemsize) for n, t in self.input_types.items()
        }
        self._output_bytes = self._new_context(largest).output_bytes
        self._outputs = self._stream.allocate(self._output_bytes)

    def run(self, feeds: Feeds, timings: Timings | None) -> Outputs:
        with self._lock:
            if self._closed:
                raise InputError(f"The engine {self._path} was closed by another thread.")
            with self._stream.current():
                context = self._context_for({name: array.shape for name, array in feeds.items()})
                block = np.empty(context.output_bytes, np.uint8)
                try:
                    with timed(timings, "copies"):
                        self._upload(feeds)
                        if timings is not None:
                            self._stream.wait()
                    with timed(timings, "model"):
                        self._launch(context)
                        if timings is not None:
                            self._stream.wait()
                    with timed(timings, "copies"):  # into ordinary memory, so this returns only once it is done
                        cuda.call("cuMemcpyDtoHAsync", block.ctypes.data, self._outputs, block.nbytes, self.stream)
                finally:
                    self._stream.wait()  # the caller's arrays are in use until here
        return {n: np.ndarray(shape, self._output_types[n], block, at) for n, (at, shape) in context.outputs.items()}

    def _upload(self, feeds: Feeds) -> None:
        for name, array in feeds.items():
            if isinstance(array, DeviceArray):  # copied too, since a CUDA graph holds fixed addresses
                cuda.call("cuMemcpyDtoDAsync", self._inputs[name], array.pointer, array.nbytes, self.stream)
            else:
                cuda.call("cuMemcpyHtoDAsync", self._inputs[name], array.ctypes.data, array.nbytes, self.stream)

    def _launch(self, context: _Context) -> None:
        # A first run does set-up that cannot be captured. The other lowerings hold loops or data-dependent shapes.
        context.runs += 1
        if self.lowering == "fused" and context.runs == 2:
            context.graph = self._stream.capture(lambda: context.execution.execute_async_v3(self.stream))
            if context.graph is None:
                warnings.warn(f"{self._path} cannot be captured in a CUDA graph, so it runs without.", stacklevel=4)
        if context.graph is not None:
            cuda.call("cuGraphLaunch", context.graph, self.stream)
        elif not context.execution.execute_async_v3(self.stream):
            raise RequirementError(f"TensorRT failed to run {self._path}. Its own message is above.")

    def _context_for(self, shapes: Shapes) -> _Context:
        key = tuple(shapes.values())
        if key not in self._contexts:
            self._check_profile(shapes)
            if len(self._contexts) == MAX_CONTEXTS:
                self._contexts.popitem(last=False)[1].close()
            context = self._new_context(shapes)
            addresses = self._inputs | {name: self._outputs + at for name, (at, _) in context.outputs.items()}
            bound = all(context.execution.set_tensor_address(name, address) for name, address in addresses.items())
            if not bound or context.output_bytes > self._output_bytes:
                raise InputError(f"{self._path} cannot bind its tensors for the shapes {shapes}. Build it again.")
            context.execution.set_device_memory(self._workspace, self._workspace_bytes)
            self._contexts[key] = context
        self._contexts.move_to_end(key)
        return self._contexts[key]

    def _new_context(self, shapes: Shapes) -> _Context:
        assert self._engine is not None
        execution = self._engine.create_execution_context(self._config)
        if execution is None:
            raise RequirementError(f"TensorRT cannot make a context for {self._path}. The GPU may be out of memory.")
        accepted = all(execution.set_input_shape(name, shape) for name, shape in shapes.items())
        outputs, size = {}, 0
        for name, dtype in self._output_types.items():
            dims = execution.get_tensor_shape(name)
            # Invalid dimensions have a negative rank, on which len() and iteration raise.
            if not accepted or dims.__len__() < 0 or min(dims, default=0) < 0:
                raise InputError(f"{self._path} has no fixed shape for {name!r} with the inputs {shapes}.")
            outputs[name] = size, tuple(dims)
            size += math.prod(dims) * dtype.itemsize
            size += -size % _ALIGNMENT
        return _Context(execution, outputs, size)

    def _check_profile(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if not (bounds := self._profile[name]).holds(shape):
                low, found, high = ("x".join(map(str, sides)) for sides in (bounds.min, shape, bounds.max))
                remedy = f"--max-batch {shape[0]}" if shape[:1] > bounds.max[:1] else f"--shape {name}:{found}"
                raise InputError(
                    f"{name} is {found}, outside this engine's profile of {low} to {high}. "
                    f"Rebuild the engine with {remedy}."
                )

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            with self._stream.current():  # each TensorRT object goes before the one that made it
                while self._contexts:
                    self._contexts.popitem()[1].close()
                self._config = None
                self._kernel_cache = None
                self._engine = None
                self._runtime = None
            self._stream.close()
