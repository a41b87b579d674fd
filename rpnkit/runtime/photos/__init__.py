"""Finding photos, and reading each as the frameworks read it."""

from rpnkit.runtime.photos.finding import Photo, find_photos, is_photo
from rpnkit.runtime.photos.reading import read_photo

__all__ = ["Photo", "find_photos", "is_photo", "read_photo"]
