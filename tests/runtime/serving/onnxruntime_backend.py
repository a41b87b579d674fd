"""A Python-based backend that Triton loads under the name `onnxruntime`, since NVIDIA's wheel lacks its own.

Like that one, it joins the requests of a batch into one call. It runs in the server's environment, without rpnkit.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        path = Path(args["model_repository"], args["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs, self.outputs = ([entry["name"] for entry in config[side]] for side in ("input", "output"))
        self._check_declared(config["input"], self.session.get_inputs())
        self._check_declared(config["output"], self.session.get_outputs())

    @staticmethod
    def _check_declared(entries, tensors):
        assert [entry["name"] for entry in entries] == [tensor.name for tensor in tensors]
        for entry, tensor in zip(entries, tensors, strict=True):
            dtype = np.dtype(backend.triton_string_to_numpy(entry["data_type"])).name.replace("float32", "float")
            dims = entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"]
            assert tensor.type == f"tensor({dtype})", tensor
            assert all(
                dim == side or not isinstance(side, int) for dim, side in zip(dims, tensor.shape[1:], strict=True)
            )

    def execute(self, requests):
        parts = {
            name: [backend.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in self.inputs
        }
        arrays = self.session.run(self.outputs, {name: np.concatenate(part) for name, part in parts.items()})
        cuts = np.cumsum([len(array) for array in parts[self.inputs[0]]])[:-1]
        return [
            backend.InferenceResponse([backend.Tensor(*output) for output in zip(self.outputs, own, strict=True)])
            for own in zip(*(np.split(array, cuts) for array in arrays), strict=True)
        ]
