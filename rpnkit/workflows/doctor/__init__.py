"""`rpnkit doctor`: what this machine can run, shown by running the bundled sample through each backend."""
