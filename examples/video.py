"""Print each frame's detections as a line of JSON: python video.py MODEL VIDEO"""

import json
import sys
from itertools import islice

import cv2

from rpnkit import runtime

MIN_SCORE = 0.5


def frames(path):
    video = cv2.VideoCapture(path)
    if not video.isOpened():
        sys.exit(f"Cannot read {path} as a video.")
    while (frame := video.read()[1]) is not None:
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)  # OpenCV decodes to BGR, and every rpnkit model takes RGB
    video.release()


model_path, video_path = sys.argv[1:]
with runtime.load(model_path) as model:
    remaining = enumerate(frames(video_path))
    while batch := dict(islice(remaining, model.batch_size())):
        for number, found in zip(batch, model.detect(list(batch.values()), min_score=MIN_SCORE), strict=True):
            row = {"frame": number, "boxes": found.boxes.tolist(), "scores": found.scores.tolist()}
            print(json.dumps(row | {"classes": found.names or found.labels.tolist()}))
