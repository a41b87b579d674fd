"""Runs Triton's PTX on the CPU, and fails on what a GPU would do silently: a stray access, stale memory, a race.

Triton's interpreter runs the Python source, one program after another. This runs what the compiler made of it, thread
by thread, with NumPy arrays across the threads. It knows only the instructions that our kernels compile to.
"""

from support.gpu.emulator.machine import Emulator
from support.gpu.emulator.memory import KernelFault

__all__ = ["Emulator", "KernelFault"]
