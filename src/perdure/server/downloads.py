"""A stored file as a response. Its bytes, type and name came from a user or a tool, so none may act in a browser."""

import re
from urllib.parse import quote

from starlette.responses import Response

from perdure.core.files import IMAGES, File

_RASTER = IMAGES | {"image/apng", "image/avif", "image/bmp", "image/heic", "image/tiff"}
# A page can load these whatever their disposition, and the console's policy trusts all that this server gives.
_LOADABLE = re.compile(r".*script.*|text/css")


def response_with(file: File) -> Response:
    name = re.sub(r"[/\\]", "_", file.name or "").strip(". ") or "file"
    plain = re.sub(r"[^\w .()+-]", "_", name, flags=re.ASCII)
    disposition = "inline" if file.media_type in _RASTER else "attachment"
    headers = {
        # Not given as `media_type`, to which Starlette would add a charset that the file may not have.
        "content-type": "application/octet-stream" if _LOADABLE.fullmatch(file.media_type) else file.media_type,
        "content-disposition": f"{disposition}; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}",
    }
    return Response(file.data, headers=headers)
