"""The stored forms of a model: the ONNX file, and an engine's sidecar."""
