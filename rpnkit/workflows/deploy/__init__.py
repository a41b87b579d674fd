"""`deploy`: export, verify, build, time and report."""
