"""Images as `data:` URIs, the form in which OpenAI's API, vLLM and HTML pages take them."""

import base64
import io

from PIL import Image


def to_data_uri(data: bytes) -> str:
    """Return the URI of an encoded image."""
    media_type = Image.open(io.BytesIO(data)).get_format_mimetype() or "image/unknown"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
