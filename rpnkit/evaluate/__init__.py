"""Parity, latency, accuracy, and the report that shows them."""
