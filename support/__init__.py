"""What the tests and the scripts share. It is not installed."""
