"""A pydicom plugin that decodes JPEG's rarer kinds, since its usual one is under the GPL.

pydicom looks up `DECODER_DEPENDENCIES` and `is_available` by these names.
"""

from typing import Any

import imagecodecs
from pydicom import uid

_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
DECODER_DEPENDENCIES = dict.fromkeys(
    [uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *_JPEG_LS], ("imagecodecs",)
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode(source: bytes, runner: Any) -> bytes:
    """Returns the raw samples of one compressed frame, and tells pydicom's runner their layout."""
    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(source)
    else:  # pydicom converts the colours itself
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    runner.set_option("planar_configuration", 0)
    return values.tobytes()
