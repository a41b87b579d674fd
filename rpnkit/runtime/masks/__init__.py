"""From the small mask inside each box to the photo's pixels."""
