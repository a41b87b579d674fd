"""From photo files to COCO results and drawings."""
