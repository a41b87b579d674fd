"""Write the files that let `rpnkit doctor` run the sample with no PyTorch. Run it when a stage's body changes."""

import torch
from safetensors.torch import save_file

from rpnkit import reference
from rpnkit.export import to_onnx
from rpnkit.workflows.doctor.sample import ANSWER, HEADS, MODEL, sample_inputs
from support.cases import read_case

if __name__ == "__main__":
    spec, inputs = to_onnx(read_case(HEADS).spec, MODEL), sample_inputs()
    *heads, sizes = (torch.from_numpy(inputs[name]) for name in spec.input_names)
    levels = spec.proposals.levels
    answer = reference.propose(spec.proposals, heads[:levels], heads[levels:], sizes)
    save_file(dict(zip(spec.output_names, answer, strict=True)), ANSWER)
