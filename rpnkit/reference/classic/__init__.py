"""maskrcnn-benchmark's and tf-faster-rcnn's own classes and layers, on the reference's stages."""
