"""Threads, control flow, and the instructions that reach past one thread."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from rpnkit.plugins.ptx import WARP_SIZE, Ptx
from support.gpu.emulator.arithmetic import TYPES, compare, compute, widen
from support.gpu.emulator.memory import KernelFault, Memory
from support.gpu.emulator.parsing import Instruction, Kernel, parse

_THREADS_AT_ONCE = 16384  # so that a register stays in the CPU's cache
_MAX_GRID = (2**31 - 1, 65535, 65535)
_REGISTERS = {"%p": TYPES["pred"], "%rs": TYPES["b16"], "%r": TYPES["b32"], "%rd": TYPES["b64"]}
_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or, "and": np.bitwise_and}
_parse = cache(parse)


class Emulator:
    """A device, as `launching.launch_chain` needs one. `counters` holds what each kernel did."""

    compute_capability, ptx_version = 90, 80

    def __init__(self, exclusive_writes: bool = True, size: int = 1 << 29) -> None:
        self.memory, self.exclusive_writes = Memory(size), exclusive_writes
        self.allocate, self.upload, self.download = self.memory.allocate, self.memory.upload, self.memory.download
        self.counters: dict[str, Counter[str]] = {}

    def launch(self, ptx: Ptx, grid: Sequence[int], arguments: Sequence[np.generic]) -> None:
        kernel, programs = _parse(ptx.text, ptx.name), math.prod(grid)
        if [argument.nbytes for argument in arguments] != list(kernel.parameters.values()):
            raise KernelFault(f"{ptx.name} takes other parameters than it was given")
        if ptx.threads != kernel.threads or not all(0 < n <= most for n, most in zip(grid, _MAX_GRID, strict=True)):
            raise KernelFault(f"{ptx.name} cannot start as {grid} programs of {ptx.threads} threads")
        counters, step = self.counters.setdefault(ptx.name, Counter()), _THREADS_AT_ONCE // ptx.threads
        with np.errstate(all="ignore"):
            for first in range(0, programs, step):
                some = np.arange(first, min(first + step, programs))
                _Threads(self, ptx, kernel, grid, some, arguments, counters).run()
        self.memory.end_launch(programs)


class _Threads:
    def __init__(self, device, ptx: Ptx, kernel: Kernel, grid, programs, arguments, counters) -> None:
        self.device, self.ptx, self.kernel, self.counters = device, ptx, kernel, counters
        self.program, self.thread = programs.repeat(ptx.threads), np.tile(np.arange(ptx.threads), len(programs))
        self.lane, self.barriers = self.thread % WARP_SIZE, np.zeros_like(self.thread)
        self.warp_start = np.arange(len(self.thread)) - self.lane
        self.shared = np.full((len(programs), -(-ptx.shared_bytes // 16) * 16), 0xA5, np.uint8)
        self.shared_start = (self.program - programs[0]) * self.shared.shape[1]
        special = {"%tid.x": self.thread, "%laneid": self.lane, "global_smem": 0}
        for axis, size, index in zip("xyz", grid, np.unravel_index(self.program, grid, order="F"), strict=True):
            special |= {f"%nctaid.{axis}": size, f"%ctaid.{axis}": index}
        # A parameter's name stands for its address, which code may choose among before it loads.
        special |= {name: address for address, name in enumerate(kernel.parameters)}
        self.parameters = np.array([value.view(f"u{value.nbytes}") for value in arguments], np.uint64)
        self.registers = {name: np.array(value, np.uint32, ndmin=1) for name, value in special.items()}

    def run(self) -> None:
        """Always go on with the threads that are furthest behind, which brings diverged ones together again."""
        runs = self.kernel.runs
        at = np.zeros(len(self.thread), np.int32)
        while len(waiting := np.flatnonzero(np.bincount(at)[: len(runs)])):
            for index in waiting:
                active = at == index
                if runs[index].is_collective:
                    active = active.reshape(-1, self.ptx.threads).all(1).repeat(self.ptx.threads)
                if active.any():
                    break
            else:
                raise KernelFault(f"{self.ptx.name}: only some of a program's threads reach a barrier")
            at[active], self.everyone = index + 1, active.all()
            warps = int(active.reshape(-1, WARP_SIZE).any(1).sum())
            self.counters["warp_instructions"] += warps * len(runs[index].instructions)
            for instruction in runs[index].instructions:
                self.mask = active & self.read(instruction.guard, TYPES["pred"]) if instruction.guard else active
                self.whole = self.everyone and not instruction.guard
                if instruction.name in ("bra", "ret"):
                    at[self.mask] = self.kernel.labels[instruction.operands[0]] if instruction.operands else len(runs)
                    continue
                try:
                    self.execute(instruction)
                except KernelFault as fault:
                    raise KernelFault(f"{self.ptx.name}: {fault}, at {instruction}") from None

    def execute(self, instruction: Instruction) -> None:
        _, name, modifiers, operands = instruction
        match name, modifiers:
            case "bar" | "barrier", _:
                self.barriers += self.mask & ("warp" not in modifiers)
            case "ld", ["param", kind]:
                addresses = np.where(self.mask, self.read(operands[1][1:-1], TYPES["u32"]), 0)
                bits = self.parameters[addresses].astype(f"u{TYPES[kind].itemsize}")
                self.write(operands[0], bits.view(TYPES[kind]))
            case "ld" | "st", [space, *_, kind]:
                where, registers = operands[::-1] if name == "ld" else operands
                for position, register in enumerate(registers.strip("{}").split(",")):
                    addresses = self.address(where, space) + position * TYPES[kind].itemsize
                    self.move(name == "ld", space, addresses, register, TYPES[kind])
            case "ldmatrix" | "stmatrix", _ if "trans" not in modifiers:
                where, registers = operands[::-1] if name == "ldmatrix" else operands
                for matrix, register in enumerate(registers.strip("{}").split(",")):
                    rows = self.address(where, "shared")[self.warp_start + 8 * matrix + self.lane // 4]
                    self.move(name == "ldmatrix", "shared", rows + self.lane % 4 * 4, register, TYPES["b32"])
            case "shfl", [_, mode, _] if operands[3] == ("0" if mode == "up" else "31"):
                step = self.read(operands[2], TYPES["s32"])
                source = {"bfly": self.lane ^ step, "up": self.lane - step, "idx": step % WARP_SIZE}[mode]
                source = self.warp_start + np.where(source < 0, self.lane, source)
                self.write(operands[0], self.read_all(operands[1], TYPES["b32"])[source])
            case "redux", [_, operation, kind] if (self.read_all(operands[2], TYPES["s32"])[self.mask] == -1).all():
                values = self.read_all(operands[1], TYPES[kind]).reshape(-1, WARP_SIZE)
                self.write(operands[0], _REDUCTIONS[operation].reduce(values, 1, values.dtype).repeat(WARP_SIZE))
            case "setp", [test, "f16x2" | "bf16x2" | "bf16" as kind]:
                targets = operands[0].split("|")
                first, second = (
                    widen(self.read(value, TYPES[f"b{16 * len(targets)}"]), kind) for value in operands[1:]
                )
                for half, target in enumerate(targets):
                    self.write(target, compare(test, first[half :: len(targets)], second[half :: len(targets)]))
            case "mov", [kind] if operands[0].startswith("{"):
                targets = operands[0].strip("{}").split(",")
                half = np.dtype(f"u{TYPES[kind].itemsize // len(targets)}")
                parts = self.read(operands[1], TYPES[kind]).view(half).reshape(-1, len(targets))
                for target, part in zip(targets, parts.T, strict=True):
                    if target.startswith("%"):
                        self.write(target, part.copy())
            case _:
                self.write(operands[0], compute(instruction, self.read))

    def move(self, loads: bool, space: str, addresses: np.ndarray, register: str, dtype: np.dtype) -> None:
        threads = np.flatnonzero(self.mask)
        addresses, memory = addresses[threads], self.device.memory
        values = np.zeros(len(self.thread), dtype) if loads else self.read_all(register, dtype)
        if space == "global":
            visitors = memory.visitors(self.program[threads], self.barriers[threads], self.thread[threads])
            if loads:
                values[threads] = memory.load(addresses, dtype, visitors)
                self.count_load(threads // WARP_SIZE, addresses)
            else:
                memory.store(addresses, values[threads], visitors, self.device.exclusive_writes)
        else:
            if ((addresses < 0) | (addresses + dtype.itemsize > self.ptx.shared_bytes)).any():
                raise KernelFault("access out of shared memory")
            cells, at = self.shared.reshape(-1).view(dtype), (self.shared_start[threads] + addresses) // dtype.itemsize
            if loads:
                values[threads] = cells[at]
            else:
                cells[at] = values[threads]
        if loads:
            self.write(register, values)

    def count_load(self, warps: np.ndarray, addresses: np.ndarray) -> None:
        """A warp's load is served in sectors of 32 bytes: four, if it reads 32 consecutive floats."""
        if len(warps):
            self.counters["loads"] += 1 + int(np.count_nonzero(np.diff(warps)))
            self.counters["sectors"] += 1 + int(np.count_nonzero(np.diff(np.sort(warps << 48 | addresses >> 5))))

    def address(self, operand: str, space: str) -> np.ndarray:
        base, _, offset = operand[1:-1].partition("+")
        return self.read_all(base, TYPES["s64" if space == "global" else "s32"]).astype(np.int64) + int(offset or 0)

    def read(self, operand: str, dtype: np.dtype) -> np.ndarray:
        """One value for each thread, or one for all."""
        if (values := self.registers.get(operand)) is not None:
            if values.itemsize != dtype.itemsize:
                values = values.astype(f"u{dtype.itemsize}")
            return values.view(dtype)
        if operand.startswith("!"):
            return ~self.read(operand[1:], dtype)
        if operand.startswith("{"):
            parts = operand[1:-1].split(",")
            half = np.dtype(f"u{dtype.itemsize // len(parts)}")
            return np.stack([self.read_all(part, half) for part in parts], 1).view(dtype)[:, 0]
        return _literal(operand, dtype)

    def read_all(self, operand: str, dtype: np.dtype) -> np.ndarray:
        return np.broadcast_to(self.read(operand, dtype), self.thread.shape)

    def write(self, register: str, values: np.ndarray) -> None:
        dtype = _REGISTERS[register.rstrip("0123456789")]
        if values.itemsize != dtype.itemsize:
            values = values.astype(dtype)  # which extends a signed value's sign
        values = values.view(dtype)
        self.registers[register] = values if self.whole else np.where(self.mask, values, self.read(register, dtype))


@cache
def _literal(text: str, dtype: np.dtype) -> np.ndarray:
    """A register that was never set holds anything."""
    bits = 0xA5A5A5A5A5A5A5A5 if text.startswith("%") else int(re.sub(r"^0[fd]", "0x", text).rstrip("U"), 0) % 2**64
    values = np.array([bits], np.uint64)
    return values != 0 if dtype == np.bool_ else values.astype(f"u{dtype.itemsize}").view(dtype)
