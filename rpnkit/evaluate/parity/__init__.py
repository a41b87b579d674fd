"""Whether a model returns its reference's boxes."""
