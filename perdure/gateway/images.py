"""Checks an attached image at the door. A provider that refused it later would refuse every turn."""

import base64
import binascii
import re

from perdure.errors import UsageError

_DATA_URL = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")


def check_image(url: str) -> str:
    if url.startswith(("https://", "http://")):  # The provider fetches it, not we.
        return url
    if not (header := _DATA_URL.match(url)):
        raise UsageError("An image must be a PNG, JPEG, GIF or WebP, as a base64 data URL or a web address.")
    try:
        base64.b64decode(url[header.end() :] or "!", validate=True)
    except (binascii.Error, ValueError):
        raise UsageError("An image's data is not valid base64.") from None
    return url
