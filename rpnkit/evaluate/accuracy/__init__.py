"""COCO AP and proposal recall."""
