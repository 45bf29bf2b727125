"""Files in messages and results. An event holds only a reference, and the bytes are stored beside the log."""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct

from perdure.core import secrets
from perdure.core.errors import ConfigError

MAX_FILES = 20  # in one message or result
MAX_BYTES = 20 * 1024 * 1024  # of those together
MAX_NAME = 255
IMAGES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})  # the kinds that every provider reads
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_TEXT = re.compile(r"text/.*|.*[/+](json|xml|yaml|toml|sql|javascript|x-sh|x-yaml|x-ndjson|rfc822)")
_SPELLINGS = {"image/jpg": "image/jpeg", "image/pjpeg": "image/jpeg", "application/x-pdf": "application/pdf"}


class FileRef(Struct, frozen=True, tag="file", gc=False):
    file: str  # a digest of its bytes
    media_type: str
    name: str | None = None
    size: int = 0

    @property
    def form(self) -> Literal["media", "text", "name"]:
        """How a model is shown the file: in its provider's form for images and PDFs, as text, or by its name alone."""
        if self.media_type in IMAGES or self.media_type == "application/pdf":
            return "media"
        return "text" if _TEXT.fullmatch(self.media_type) else "name"

    @property
    def label(self) -> str:
        return f"[file {self.name or self.file}, {self.media_type}]"


class File:
    """Bytes with a media type, such as "image/png", and perhaps a name."""

    def __init__(self, data: bytes, media_type: str, name: str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ConfigError(f"A file's data is a {type(data).__name__}. Give bytes, as in text.encode().")
        kind = str(media_type).partition(";")[0].strip().lower()
        if not _MEDIA_TYPE.fullmatch(kind):
            raise ConfigError(f'A file has the media type {media_type!r:.100}. Give one such as "image/png".')
        if name is not None and not (isinstance(name, str) and len(name) <= MAX_NAME):
            raise ConfigError(f"A file has the name {name!r:.100}. Give a string of up to {MAX_NAME} characters.")
        self._data: bytes | Callable[[], bytes] = bytes(data)
        self.media_type = _SPELLINGS.get(kind, kind)
        self.name = "".join(it if it.isprintable() else " " for it in name or "").strip() or None

    @property
    def data(self) -> bytes:
        """A file of `ctx.files` is read from the store each time, so keep the bytes if you need them twice."""
        return self._data if isinstance(self._data, bytes) else self._data()

    @cached_property
    def _ref(self) -> FileRef:
        data = bytes_to_store(self)
        return FileRef(digest_of(data), self.media_type, self.name, len(data))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and other._ref == self._ref

    def __hash__(self) -> int:
        return hash(self._ref)

    def __repr__(self) -> str:
        return f"<File {self.name or self._ref.file}, {self.media_type}, {self._ref.size:,} bytes>"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def bytes_to_store(file: File) -> bytes:
    """A text file is scrubbed of secrets, as all other text is."""
    data = file.data
    if not (isinstance(file._data, bytes) and _TEXT.fullmatch(file.media_type) and secrets.may_be_in(data)):
        return data
    return secrets.scrub(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def ref_of(file: File | FileRef) -> FileRef:
    return file if isinstance(file, FileRef) else file._ref


def stored_file(ref: FileRef, data: bytes | Callable[[], bytes]) -> File:
    """The file that the reference stands for. Given a function, it holds no bytes."""
    file = File(b"", ref.media_type, ref.name)
    file._data, file._ref = data, ref
    return file


def check_limits(sizes: Sequence[int], what: str) -> None:
    if len(sizes) > MAX_FILES:
        raise ConfigError(f"The {what} has {len(sizes):,} files. The limit is {MAX_FILES}.")
    if sum(sizes) > MAX_BYTES:
        raise ConfigError(f"The {what} has files of {sum(sizes):,} bytes. The limit is {MAX_BYTES:,} (20 MiB) in all.")
