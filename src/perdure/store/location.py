"""Which database a `--db` value names."""

import os
import re
from contextlib import suppress
from pathlib import Path

from perdure.core.errors import ConfigError, missing_extra
from perdure.store.dialect import Dialect

DEFAULT = ".perdure/perdure.db"


def dialect_for(db: str | os.PathLike[str] | None) -> Dialect:
    text = os.fspath(db or "").strip() or os.environ.get("PERDURE_DB", "").strip() or _default()
    url = re.match(r"([a-z][a-z0-9]+)(?:\+\w+)?://(.*)", text, re.IGNORECASE | re.DOTALL)
    scheme, rest = (url[1].lower(), url[2]) if url else ("sqlite", "/" + text)
    if scheme in ("postgresql", "postgres"):
        try:
            from perdure.store.postgres import Postgres
        except ImportError as error:
            raise missing_extra("A PostgreSQL store", "postgres", "psycopg[binary]") from error
        return Postgres(f"postgresql://{rest}")
    if scheme != "sqlite":
        raise ConfigError(f"A store cannot be kept in {scheme}://. Give a file's path or a postgresql:// URL.")
    path = rest.removeprefix("/")  # as in SQLAlchemy: three slashes before a relative path, four before an absolute
    if path in ("", ":memory:"):
        raise ConfigError("A store in memory would not outlive its process. Give a file's path.")
    from perdure.store.sqlite import SQLite

    return SQLite(Path(os.path.expanduser(path)))


def _default() -> str:
    """It lands in the user's project unasked, and holds prompts and results, so it is kept out of their commits."""
    folder = Path(DEFAULT).parent
    with suppress(OSError):  # the file is there already, or opening the store will say what is wrong
        folder.mkdir(exist_ok=True)
        with open(folder / ".gitignore", "x") as file:
            file.write("*\n")
    return DEFAULT
