"""The instructions whose result depends only on one thread's operands."""

import operator
from collections.abc import Callable

import numpy as np

from support.gpu.emulator.parsing import Instruction

Read = Callable[[str, np.dtype], np.ndarray]

TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
_U32 = TYPES["u32"]
_ELEMENTWISE = {
    "mov": np.copy,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,  # these two return the operand that is not NaN
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "rem": np.fmod,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "popc": lambda a: np.bitwise_count(a).astype(_U32),
}
_ROUNDINGS = {"rzi": np.trunc, "rpi": np.ceil, "rmi": np.floor, "rni": np.rint}


def compute(instruction: Instruction, read: Read) -> np.ndarray:
    _, name, modifiers, (_, *sources) = instruction
    if name == "cvt":
        return _convert(modifiers, sources[0], read)
    dtype = TYPES[modifiers[-1]]
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*(read(source, dtype) for source in sources))
    first = read(sources[0], dtype)
    match name:
        case "mul" | "mad" | "fma":
            return _multiply(modifiers, first, read(sources[1], dtype), sources[2:], read)
        case "selp":
            return np.where(read(sources[2], TYPES["pred"]), first, read(sources[1], dtype))
        case "setp":
            return compare(modifiers[0], first, read(sources[1], dtype))
        case "shl" | "shr":  # NumPy too shifts everything out when the amount is the width or more
            amount = np.minimum(read(sources[1], _U32), 64).astype(dtype)
            return first << amount if name == "shl" else first >> amount
        case "bfe":
            start, length = (read(source, dtype) for source in sources[1:])
            return first << (8 * dtype.itemsize - start - length) >> (8 * dtype.itemsize - length)
        case "prmt":
            pool, selector = first.astype(np.uint64) | read(sources[1], dtype).astype(np.uint64) << 32, sources[2]
            nibbles = [read(selector, dtype) >> 4 * place & 15 for place in range(4)]
            picked = [((pool >> 8 * (nibble & 7)).astype(np.int8), nibble > 7) for nibble in nibbles]
            picked = [np.where(signed, byte >> 7, byte).astype(np.uint8).astype(_U32) for byte, signed in picked]
            return sum(byte << 8 * place for place, byte in enumerate(picked))
    raise NotImplementedError(f"The emulator does not know {name}.{'.'.join(modifiers)}.")


def _multiply(modifiers: list[str], first: np.ndarray, second: np.ndarray, addend: list[str], read: Read) -> np.ndarray:
    dtype = first.dtype
    if "lo" in modifiers or (dtype.kind == "f" and not addend):
        product = first * second
    else:
        wide = np.dtype(np.longdouble if dtype == np.float64 else f"{dtype.kind}{2 * dtype.itemsize}")
        product = first.astype(wide) * second.astype(wide)
        if "hi" in modifiers:
            product = (product >> 8 * dtype.itemsize).astype(dtype)
        dtype = wide if "wide" in modifiers else dtype
    return (product + read(addend[0], dtype)).astype(dtype) if addend else product


def compare(test: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    ordered = (first == first) & (second == second) if first.dtype.kind == "f" else np.True_
    if test in ("num", "nan"):
        return ordered == (test == "num")
    result = getattr(operator, test[:2])(first, second)
    return result | ~ordered if test.endswith("u") else result & ordered


def widen(bits: np.ndarray, kind: str) -> np.ndarray:
    """The float16 or bfloat16 values that are packed in `bits`, as float32."""
    if kind.startswith("bf16"):
        return (bits.view(np.uint16).astype(_U32) << 16).view(np.float32)
    return bits.view(np.float16).astype(np.float32)


def _convert(modifiers: list[str], source: str, read: Read) -> np.ndarray:
    target = TYPES[modifiers[-2]]
    if modifiers[-1] == "bf16":
        return widen(read(source, TYPES["b16"]), "bf16").astype(target)
    values = read(source, TYPES[modifiers[-1]])
    if modifiers[0] in _ROUNDINGS:
        values = _ROUNDINGS[modifiers[0]](values)
        if target.kind != "f":
            values = np.nan_to_num(values.astype(np.float64)).clip(np.iinfo(target).min, np.iinfo(target).max)
    return values.astype(target)
