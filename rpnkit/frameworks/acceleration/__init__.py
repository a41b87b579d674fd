"""What `accelerate` runs, whatever the framework."""
