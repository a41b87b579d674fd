"""Launching, emulating and inspecting the compiled kernels."""
