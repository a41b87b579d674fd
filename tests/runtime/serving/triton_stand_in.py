"""A gRPC server that speaks Triton's protocol for one packaged ONNX model, and holds each tensor to its config."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import triton_to_np_dtype

from support.models import session


def read_config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def type_name(entry):
    return model_config_pb2.DataType.Name(entry.data_type).removeprefix("TYPE_")


def infer(folder, feeds):
    """The outputs as a server would send them."""
    config = read_config(folder)
    names = [entry.name for entry in config.output]
    outputs = dict(zip(names, session(folder / "1/model.onnx").run(names, feeds), strict=True))
    assert list(feeds) == [entry.name for entry in config.input]
    for entry in [*config.input, *config.output]:
        array, dims = (feeds | outputs)[entry.name], entry.reshape.shape if entry.HasField("reshape") else entry.dims
        assert entry.dims and array.dtype == triton_to_np_dtype(type_name(entry))
        assert 1 <= len(array) <= config.max_batch_size
        assert all(dim in (-1, side) for dim, side in zip(dims, array.shape[1:], strict=True))
    return {entry.name: outputs[entry.name].reshape(-1, *entry.dims) for entry in config.output}


def warm_up(folder):
    config, feeds = read_config(folder), {}
    (sample,) = config.model_warmup
    for name in (entry.name for entry in config.input):
        entry = sample.inputs[name]
        dtype = triton_to_np_dtype(type_name(entry))
        data = (
            np.zeros(entry.dims, dtype)
            if entry.zero_data
            else np.fromfile(folder / "warmup" / entry.input_data_file, dtype)
        )
        feeds[name] = np.stack([data.reshape(entry.dims)] * sample.batch_size)
    return infer(folder, feeds)


class _Service(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, repository):
        self.repository = repository

    def ModelConfig(self, request, context):
        return service_pb2.ModelConfigResponse(config=read_config(self.repository / request.name))

    def ModelInfer(self, request, context):
        folder, reply = self.repository / request.model_name, service_pb2.ModelInferResponse()
        feeds = {
            tensor.name: np.frombuffer(content, triton_to_np_dtype(tensor.datatype)).reshape(tensor.shape)
            for tensor, content in zip(request.inputs, request.raw_input_contents, strict=True)
        }
        for entry, array in zip(read_config(folder).output, infer(folder, feeds).values(), strict=True):
            reply.outputs.add(name=entry.name, datatype=type_name(entry), shape=array.shape)
            reply.raw_output_contents.append(array.tobytes())
        return reply


@contextmanager
def serve(repository):
    """Yield the address, which is a free port on loopback."""
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Service(repository), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
