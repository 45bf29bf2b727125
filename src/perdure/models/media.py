"""Images and PDFs in a request. Their base64 is made piece by piece as it is sent, so no whole copy of it exists."""

from base64 import b64encode
from collections.abc import AsyncIterator

import msgspec

from perdure.core.files import File
from perdure.models.wire import Json

PDF = "application/pdf"
_PIECE_BYTES = 3 * 64 * 1024  # a multiple of 3, so that only a file's last piece is padded
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Base64:
    """Stands in a body for a JSON string: the prefix, then the file's bytes in base64."""

    def __init__(self, file: File, prefix: str = "") -> None:
        self.file, self.prefix = file, prefix

    def __len__(self) -> int:
        return len(self.prefix) + (len(self.file.data) + 2) // 3 * 4


def data_url(file: File) -> Base64:
    return Base64(file, f"data:{file.media_type};base64,")


def openai_pdf(file: File) -> Json:
    """OpenAI requires a filename. It gets the ending too, since the API also takes other kinds of document."""
    name = file.name or "file"
    return {"filename": name if name.lower().endswith(".pdf") else f"{name}.pdf", "file_data": data_url(file)}


class Body:
    """A request's JSON, with a gap for each file."""

    def __init__(self, fields: Json) -> None:
        self.is_partly_sent = False
        self._files: list[Base64] = []
        self._json = msgspec.json.encode(fields, enc_hook=self._gap)

    def __len__(self) -> int:
        return len(self._json) + sum(len(it) - 1 for it in self._files)

    def __eq__(self, other: object) -> bool:
        """Only bodies of one request are compared, and those have the same files."""
        return isinstance(other, Body) and self._json == other._json

    async def decoded(self) -> Json:
        """As plain values, with a whole copy of each file."""
        return msgspec.json.decode(b"".join([piece async for piece in self]), type=Json)

    @property
    def content(self) -> "bytes | Body":
        return self if self._files else self._json

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self.is_partly_sent = True
        *before, last = self._json.split(b"\0")
        for text, it in zip(before, self._files, strict=True):
            yield text + it.prefix.encode()
            data = it.file.data
            for start in range(0, len(data), _PIECE_BYTES):
                yield b64encode(data[start : start + _PIECE_BYTES])
        yield last
        self.is_partly_sent = False

    def release(self) -> None:
        """The HTTP client keeps a request in a cycle, which would hold the files until the next collection."""
        self._files = []

    def _gap(self, value: object) -> msgspec.Raw:
        if not isinstance(value, Base64):
            raise TypeError(f"a value of type {type(value).__name__} is not JSON")
        self._files.append(value)
        return msgspec.Raw(b'"\0"')  # JSON never holds this byte unescaped


def longest_side(image: bytes) -> int:
    """In pixels, from the image's header. It is 0 where that cannot be read, which leaves it to the provider."""

    def little(start: int, end: int) -> int:
        return int.from_bytes(image[start:end], "little")

    def big(start: int, end: int) -> int:
        return int.from_bytes(image[start:end], "big")

    if image.startswith(b"\x89PNG"):
        return max(big(16, 20), big(20, 24))
    if image.startswith(b"GIF8"):
        return max(little(6, 8), little(8, 10))
    if image.startswith(b"WEBPVP8 ", 8):
        return max(little(26, 28) & 0x3FFF, little(28, 30) & 0x3FFF)
    if image.startswith(b"WEBPVP8L", 8):
        return max(little(21, 25) & 0x3FFF, little(21, 25) >> 14 & 0x3FFF) + 1
    if image.startswith(b"WEBPVP8X", 8):
        return max(little(24, 27), little(27, 30)) + 1
    at = 2
    for _ in range(1000 if image.startswith(b"\xff\xd8") else 0):  # a JPEG's segments, up to that of its frame
        if not image.startswith(b"\xff", at):
            break
        if big(at + 1, at + 2) in _JPEG_FRAMES:
            return max(big(at + 5, at + 7), big(at + 7, at + 9))
        at += 2 + big(at + 2, at + 4)
    return 0
