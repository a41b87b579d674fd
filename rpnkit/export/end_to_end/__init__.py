"""`--end-to-end`: each framework's resize, normalisation and padding as standard operators, around the network."""

from rpnkit.export.end_to_end.wrapping import end_to_end_recipe, take_photos

__all__ = ["end_to_end_recipe", "take_photos"]
