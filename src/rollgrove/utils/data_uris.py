"""Images as `data:` URIs, the form in which OpenAI's API and vLLM take them."""

import base64
import io

from PIL import Image


def to_data_uri(data: bytes) -> str:
    """Return the URI of an encoded image."""
    media_type = Image.open(io.BytesIO(data)).get_format_mimetype() or "image/unknown"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def to_png(image: Image.Image) -> bytes:
    """Return a file with the image's pixels and no metadata, such as a colour that counts as transparent."""
    pixels = image.copy()
    pixels.info.clear()
    encoded = io.BytesIO()
    pixels.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()
