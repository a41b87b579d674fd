"""What each command does, as Python calls."""
