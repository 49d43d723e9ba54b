"""Image file I/O, resizing and color conversion."""
