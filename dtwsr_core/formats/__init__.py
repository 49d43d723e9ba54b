"""Image files with their bit depth and metadata, for `dtwsr upscale`.

libvips decodes and encodes the pixels. It re-encodes PNG text, drops gamma and CICP, and stores no
EXIF in TIFF, so that metadata is copied at the container level. The nodes do not import it.
"""
