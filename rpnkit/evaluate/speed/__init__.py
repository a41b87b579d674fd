"""How fast a model is, beside PyTorch."""
