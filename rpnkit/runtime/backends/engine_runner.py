"""An engine in TensorRT or TensorRT-RTX.

Its buffers are allocated at load, for the profile's largest shapes. A call first copies its inputs to a staging block,
and then takes its turn on the engine. So with two threads, one call's copies overlap the other's run.
"""

import threading
import warnings
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from rpnkit.errors import InputError, RequirementError
from rpnkit.files import StrPath
from rpnkit.runtime.backends import cuda, engine_file
from rpnkit.runtime.backends.engine_caches import KernelCache, cache_path
from rpnkit.runtime.backends.engine_memory import Layout, Shapes, Staging
from rpnkit.runtime.backends.requirements import TITLES
from rpnkit.runtime.backends.runner import Feeds, Outputs, Timings, Traits, network_arithmetic, timed
from rpnkit.runtime.formats.sidecar import Sidecar, format_shape, read_engine
from rpnkit.spec.model import Target

CONTEXTS_PER_BATCH_SIZE = 64  # at 800 by 1333, photos of proportions from 1:2 to 2:1 pad to 43 shapes
MAX_CONTEXTS = 512


@dataclass
class _Context:
    """An execution context that is set to one call's shapes. All contexts take turns on the same memory."""

    execution: Any
    outputs: Layout
    runs: int = 0
    graph: Any = None

    def release(self) -> Any:
        """Give up the execution context, and destroy the graph that depends on its shapes."""
        if self.graph is not None:
            cuda.call("cuGraphExecDestroy", self.graph)
        execution, self.execution, self.graph = self.execution, None, None
        return execution


def context_limit(sidecar: Sidecar) -> int:
    """How many sets of input shapes keep a context of their own.

    Changing a context's shapes voids its CUDA graph, and TensorRT is reported to leak memory each time that a plugin
    meets new ones. A plain engine has neither graph nor plugins, so one context serves it.
    """
    return 1 if sidecar.lowering == "plain" else min(CONTEXTS_PER_BATCH_SIZE * sidecar.max_batch, MAX_CONTEXTS)


class EngineRunner:
    backend = "tensorrt"
    bodies: Target | None = None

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
        self._staging_lock, self._engine_lock = threading.Lock(), threading.Lock()  # always taken in this order
        self._contexts: OrderedDict[tuple[tuple[int, ...], ...], _Context] = OrderedDict()  # the latest used last
        self._context_limit = context_limit(sidecar)
        self._runtime = self._engine = self._config = None
        self._kernel_cache: KernelCache | None = None
        self._closed, self._streams = False, ExitStack()
        self._run_stream = self._streams.enter_context(cuda.Stream(gpu))
        try:
            self._copy_stream = self._streams.enter_context(cuda.Stream(gpu))
            self.stream = self._copy_stream.handle
            with self._run_stream.current():
                self._runtime, self._engine = engine_file.deserialize(self._trt, content, path, sidecar, found)
                self._configure(self._engine, sidecar, found)
                self._allocate(self._engine)
                self._save_kernels()  # a server may never close its model
        except BaseException:
            self.close()
            raise

    def _configure(self, engine: Any, sidecar: Sidecar, gpu: cuda.Gpu) -> None:
        """Choose what contexts are made with: no memory of their own, and in TensorRT-RTX the kernels so far."""
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if sidecar.toolkit != "tensorrt_rtx":
            self._config = strategy
            return
        self._config = config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        toolkit = f"{TITLES[sidecar.toolkit]} {self._trt.__version__}"
        self._kernel_cache = KernelCache(config, cache_path(toolkit, gpu.name, "kernels"))

    def _allocate(self, engine: Any) -> None:
        types = {n: np.dtype(self._trt.nptype(engine.get_tensor_dtype(n))) for n in engine_file.tensor_names(engine)}
        self.input_types = {name: types.pop(name) for name in self.spec.input_names}
        self._output_types = types
        shapes = {name: tuple(engine.get_tensor_profile_shape(name, 0)[2]) for name in self.input_types}
        largest = Layout.of(shapes, self.input_types)
        self._workspace_bytes = engine.device_memory_size_v2
        self._workspace = self._run_stream.allocate(self._workspace_bytes)
        self._staging = Staging(self._copy_stream, largest.size)
        self._inputs = self._run_stream.allocate(largest.size)
        execution = self._spare_execution()
        output_bytes = self._set_shapes(execution, shapes).size
        self._outputs = self._run_stream.allocate(output_bytes)
        self._pinned_outputs = self._run_stream.allocate_pinned(output_bytes)
        self._contexts[tuple(shapes.values())] = self._bind(execution, largest)

    def run(self, feeds: Feeds, timings: Timings | None) -> Outputs:
        shapes = {name: tuple(feeds[name].shape) for name in self.input_types}
        self._check_profile(shapes)
        inputs = Layout.of(shapes, self.input_types)
        with ExitStack() as turn:
            with self._staging_lock:
                if self._closed:
                    raise InputError(f"The engine {self._path} was closed by another thread.")
                with self._copy_stream.current(), timed(timings, "copies"):
                    self._staging.fill(feeds, inputs)
                turn.enter_context(self._engine_lock)
                turn.enter_context(self._run_stream.current())
                turn.callback(self._run_stream.wait)  # after an error too, the next call finds the engine idle
                with timed(timings, "copies"):  # a CUDA graph holds fixed addresses, and the staging block is wanted
                    self._enqueue("cuMemcpyDtoDAsync", self._inputs, self._staging.address, inputs.size)
                    self._run_stream.wait()
            context = self._context_for(inputs)
            with timed(timings, "model"):
                self._launch(context)
                if timings is not None:
                    self._run_stream.wait()
            with timed(timings, "copies"):
                return self._download(context.outputs)

    def _enqueue(self, function: str, *arguments: Any) -> None:
        cuda.call(function, *arguments, self._run_stream.handle)

    def _download(self, outputs: Layout) -> Outputs:
        self._enqueue("cuMemcpyDtoHAsync", self._pinned_outputs.ctypes.data, self._outputs, outputs.size)
        self._run_stream.wait()
        return outputs.arrays(self._pinned_outputs[: outputs.size].copy())

    def _launch(self, context: _Context) -> None:
        def execute() -> bool:
            return context.execution.execute_async_v3(self._run_stream.handle)

        # A first run does set-up that cannot be captured. The other lowerings hold loops or data-dependent shapes.
        context.runs += 1
        if self.lowering == "fused" and context.runs == 2:
            context.graph = self._run_stream.capture(execute)
            if context.graph is None:
                warnings.warn(f"{self._path} cannot be captured in a CUDA graph, so it runs without.", stacklevel=4)
        if context.graph is not None:
            self._enqueue("cuGraphLaunch", context.graph)
        elif not execute():
            raise RequirementError(f"TensorRT failed to run {self._path}. Its own message is above.")

    def _context_for(self, inputs: Layout) -> _Context:
        key = tuple(inputs.shapes.values())
        if key not in self._contexts:
            self._contexts[key] = self._bind(self._spare_execution(), inputs)
        self._contexts.move_to_end(key)
        return self._contexts[key]

    def _spare_execution(self) -> Any:
        """A new execution context, or else the one that was used longest ago."""
        assert self._engine is not None
        if len(self._contexts) < self._context_limit:
            if (execution := self._engine.create_execution_context(self._config)) is not None:
                return execution
            if not self._contexts:
                raise RequirementError(
                    f"TensorRT cannot make a context for {self._path}. The GPU may be out of memory."
                )
            self._context_limit = len(self._contexts)  # the GPU has room for no more
        return self._contexts.popitem(last=False)[1].release()

    def _bind(self, execution: Any, inputs: Layout) -> _Context:
        outputs = self._set_shapes(execution, inputs.shapes)
        addresses = inputs.addresses(self._inputs) | outputs.addresses(self._outputs)
        bound = all(execution.set_tensor_address(name, address) for name, address in addresses.items())
        if not bound or outputs.size > len(self._pinned_outputs):
            raise InputError(f"{self._path} cannot bind its tensors for the shapes {inputs.shapes}. Build it again.")
        execution.set_device_memory(self._workspace, self._workspace_bytes)
        return _Context(execution, outputs)

    def _set_shapes(self, execution: Any, shapes: Shapes) -> Layout:
        """Give a context these input shapes, and return the layout of the outputs that follow from them."""
        accepted = all(execution.set_input_shape(name, shape) for name, shape in shapes.items())
        outputs = {}
        for name in self._output_types:
            dims = execution.get_tensor_shape(name)
            # Invalid dimensions have a negative rank, on which len() and iteration raise.
            if not accepted or dims.__len__() < 0 or min(dims, default=0) < 0:
                raise InputError(f"{self._path} has no fixed shape for {name!r} with the inputs {shapes}.")
            outputs[name] = tuple(dims)
        return Layout.of(outputs, self._output_types)

    def _check_profile(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if (bounds := self._profile[name]).holds(shape):
                continue
            if shape[:1] > bounds.max[:1]:
                remedy = f"--max-batch {shape[0]}"
            elif self.spec.end_to_end:
                remedy = f"--image-size {format_shape(shape[1:3])} --max-batch {bounds.max[0]}"
            else:
                remedy = f"--shape {name}:{format_shape(shape)}"
            raise InputError(
                f"{name} is {format_shape(shape)}, outside this engine's profile of {format_shape(bounds.min)} to "
                f"{format_shape(bounds.max)}. Rebuild the engine with {remedy}."
            )

    def _save_kernels(self) -> None:
        if self._kernel_cache is not None:
            self._kernel_cache.save()

    def close(self) -> None:
        with self._staging_lock, self._engine_lock:
            if self._closed:
                return
            self._closed = True
            with self._streams, self._run_stream.current():  # each TensorRT object goes before the one that made it
                while self._contexts:
                    self._contexts.popitem()[1].release()
                self._save_kernels()  # those that it specialised for the shapes that it met
                self._config = None
                self._kernel_cache = None
                self._engine = None
                self._runtime = None
