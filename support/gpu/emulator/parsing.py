"""PTX text as runs of instructions with no jump into or out of their middle."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_COLLECTIVE = ("bar", "barrier", "shfl", "redux", "ldmatrix", "stmatrix")


class Instruction(NamedTuple):
    guard: str | None  # "%p1" or "!%p1"
    name: str
    modifiers: list[str]
    operands: list[str]


@dataclass
class Run:
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def is_collective(self) -> bool:
        """Whether all of a program's threads must have arrived before it starts."""
        return any(instruction.name in _COLLECTIVE for instruction in self.instructions)


class Kernel(NamedTuple):
    parameters: dict[str, int]  # with their sizes in bytes
    threads: int
    runs: list[Run]
    labels: dict[str, int]


def parse(ptx: str, name: str) -> Kernel:
    ptx = re.sub(r"//.*|\.loc\s.*|\$L__tmp\d+:", "", ptx)
    header, threads, body = re.search(
        rf"\.entry {name}\((.*?)\)\s*\.reqntid (\d+)(.*?)\$L__func_end", ptx, re.S
    ).groups()
    parameters = {text.split()[-1]: int(text.split()[1][2:]) // 8 for text in header.split(",")}
    runs, labels = [Run()], {}
    for label, guard, opcode, operands in re.findall(r"(\$\w+):|(?:@(!?%\w+)\s+)?([.\w][.\w:]*)([^;]*);", body):
        if label:
            labels[label] = len(runs)
            runs.append(Run())
        elif not opcode.startswith("."):
            name, *modifiers = opcode.replace("::cta", "").split(".")
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,]+", re.sub(r"\s", "", operands))
            runs[-1].instructions.append(Instruction(guard or None, name, modifiers, operands))
            if name in ("bra", "ret"):
                runs.append(Run())
    return Kernel(parameters, int(threads), runs, labels)
