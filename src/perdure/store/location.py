"""Which database a `--db` value names.

Almost any text is a valid path, so a connection string has to be told by its looks. No message here quotes the value.
"""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from perdure.core.errors import ConfigError, missing_extra
from perdure.store.dialect import Dialect

DEFAULT = ".perdure/perdure.db"

_WAYS = "Give a file's path, or postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
_KEYWORD = r"(?:host|hostaddr|port|dbname|user|password|service|sslmode|options)\s*="
_URL = re.compile(r"([a-z][a-z0-9]+)(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
# What is copied along with a connection string: the command that takes it, or the name of the setting that holds it.
_LEAD = re.compile(rf"(?:\$ )?(?:psql\s+(?:-d\s+)?|(?:export\s+)?(?!{_KEYWORD})[\w.]+(?:\s*=|:\s))\s*", re.IGNORECASE)
_QUOTED = re.compile(r"""["'`\u2018\u201c](.*)["'`\u2019\u201d][;,]?""", re.DOTALL)
_PAIRS = re.compile(rf"(?:[a-z_]+\s*=\s*[^\s=]*\s+)*{_KEYWORD}")
# A password among other settings, or in a URL whose slashes `Path` has merged, marks a string wherever it begins.
_CREDENTIALS = re.compile(r"""[\s;,?&]["']?\w*(?:password|pwd)["']?\s*[=:]|(?::/|//)[^/]*:.*@""", re.IGNORECASE)
_OTHER_SIGNS = re.compile(
    r"""^(?:[^/]*:.*@ | jdbc: | postgres(?:ql)?:/ | psql\s+-) | :// | \b(?:data\ source|server|host)\s*=.*;""",
    re.IGNORECASE | re.VERBOSE,
)
# These are also seen in the names of files, so they do not count where the value ends as a SQLite file's name does.
_WEAK_SIGNS = re.compile(
    rf"^(?:{_KEYWORD}|\w*(?:password|pwd)=|[\w.-]+:\d{{4,5}}(?:[:/]|$))|@[\w.-]+:\d", re.IGNORECASE
)
_FILE_NAME = re.compile(r"\S+\.(?:db3?|sqlite3?)", re.IGNORECASE)

_log = logging.getLogger("perdure.store")


def dialect_for(db: str | os.PathLike[str] | None) -> Dialect:
    if not isinstance(db, str | bytes | os.PathLike | None):
        raise ConfigError(f"db is a {type(db).__name__}, not a string. {_WAYS}")
    text = os.fsdecode(db or "").strip() or os.environ.get("PERDURE_DB", "").strip() or _default()
    # Release 1 took all but a bare URL for a path, so a file of that name may hold tasks, and have workers on it.
    if not _URL.match(text) and os.path.isfile(os.path.expanduser(text)):
        return _sqlite(text)
    bare = _unwrapped(text)
    if url := _URL.match(re.sub(r"(?i)^jdbc:(?=postgresql://)", "", bare)):
        if (scheme := url[1].lower()) in ("postgresql", "postgres"):
            return _postgres(bare)
        if scheme != "sqlite":
            raise ConfigError(f"A store cannot be kept in {scheme}://. Give a file's path or a postgresql:// URL.")
        # As in SQLAlchemy: three slashes before a relative path, four before an absolute.
        return _sqlite(url[2].removeprefix("/"))
    return _postgres(bare) if _PAIRS.match(bare) and not _FILE_NAME.fullmatch(bare) else _sqlite(text)


def _unwrapped(text: str) -> str:
    text = text.lstrip("\ufeff ")
    if not _PAIRS.match(text) and (lead := _LEAD.match(text)):
        text = text[lead.end() :]
    return quoted[1].strip() if (quoted := _QUOTED.fullmatch(text)) else text


def _postgres(text: str) -> Dialect:
    try:
        from perdure.store.postgres import Postgres
    except ImportError as error:
        raise missing_extra("A PostgreSQL store", "postgres", "psycopg[binary]") from error
    return Postgres(text)


def _sqlite(path: str) -> Dialect:
    if path in ("", ":memory:"):
        raise ConfigError("A store in memory would not outlive its process. Give a file's path.")
    from perdure.store.sqlite import SQLite

    dialect = SQLite(Path(os.path.expanduser(path)))
    if _looks_like_connection_string(path):
        if not os.path.isfile(dialect.path):
            escape = "" if _CREDENTIALS.search(path) else " If a file is meant, begin its path with ./"
            raise ConfigError(
                f"The store looks like a connection string, in a form that cannot be used. {_WAYS}{escape}"
            )
        dialect.label = "[a SQLite file that is named like a connection string]"
        _log.warning(
            "The store is a SQLite file whose name looks like a connection string. If a file is meant, rename it. "
            "If PostgreSQL is, export the file's tasks, delete it, and import them."
        )
    return dialect


def _looks_like_connection_string(path: str) -> bool:
    if _CREDENTIALS.search(path):
        return True
    if path.startswith(("/", "./", "../", "~")):
        return False
    return bool(_OTHER_SIGNS.search(path) or (_WEAK_SIGNS.search(path) and not _FILE_NAME.fullmatch(path)))


def _default() -> str:
    """It lands in the user's project unasked, and holds prompts and results, so it is kept out of their commits."""
    folder = Path(DEFAULT).parent
    with suppress(OSError):  # the file is there already, or opening the store will say what is wrong
        folder.mkdir(exist_ok=True)
        with open(folder / ".gitignore", "x") as file:
            file.write("*\n")
    return DEFAULT
