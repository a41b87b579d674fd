"""The parts of scripts/gpu_check.py, one module for each of its sections."""
