"""From a PostgreSQL connection string to libpq's options.

libpq does the parsing. But its errors quote the string, and it reads the tail of an unescaped password as a host or a
database, which later messages would name. So both cases get a message of ours, which quotes nothing.
"""

import re
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from perdure.core import secrets
from perdure.core.errors import StoreError

_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_URL = re.compile(r"(jdbc:)?\w+(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_ADVICE = (
    "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of @ / % or a space in the password "
    "percent-encoded (%40 %2F %25 %20), or host=HOST port=PORT dbname=DATABASE user=USER password='PASSWORD'."
)


def options_in(text: str) -> dict[str, str]:
    if url := _URL.match(text):
        text = _respelled(url[2], is_jdbc=bool(url[1]))
    try:
        options = {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except (psycopg.Error, ValueError) as error:
        raise _unreadable(text, str(error)) from None
    if _has_stray_password(options):
        raise StoreError(
            f"The PostgreSQL connection string has a bad port, or a password that runs into its other parts. {_ADVICE}"
        )
    for secret in filter(None, map(options.get, _SECRETS)):
        secrets.remember(secret)
        secrets.remember(quote(secret, safe=""))
    return options


def _respelled(rest: str, *, is_jdbc: bool) -> str:
    """A URL as libpq takes it, from what follows the scheme of any driver's."""
    # Without a slash before the query, libpq would take an @ in there for the end of a password.
    rest = re.sub(r"^([^/@?]*)(?=\?(?:\w+=[^&@]*&)*(?:user|password)=)", r"\1/", rest)
    place, slash, tail = rest.partition("/")
    if is_jdbc:  # there a plus is a space, and `ssl=true` verifies the server, which libpq's does not
        tail = tail.replace("+", "%20")
        tail = re.sub(r"(?<=[?&])ssl=true(&|$)", "" if "sslmode=" in tail else r"sslmode=verify-full\1", tail)
    tail = re.sub(r"(?<=[?&])ssl=false(&|$)", "", tail)
    tail = re.sub(r"(?<=[?&])ssl=(?=disable|allow|prefer|require|verify-)", "sslmode=", tail)  # asyncpg's name for it
    return f"postgresql://{place}{slash}{tail}"


def _unreadable(text: str, cause: str) -> StoreError:
    unknown = re.search(r'invalid URI query parameter: "(\w+)"', cause)
    # A parameter is named only where it cannot be a piece of a password.
    if unknown and not re.search(r"\?.*(?:@|password=|secret=)", text, re.IGNORECASE | re.DOTALL):
        return StoreError(f"The PostgreSQL URL has the parameter {unknown[1]}, which libpq does not know. Remove it.")
    return StoreError(f"The PostgreSQL connection string cannot be read. {_ADVICE}")


def _has_stray_password(options: dict[str, str]) -> bool:
    plain = {name: value for name, value in options.items() if name not in _SECRETS}
    return (
        any("@" in plain.get(name, "") for name in ("host", "hostaddr", "dbname", "sslmode"))
        or not re.fullmatch(r"\d{0,5}(?:,\d{0,5})*", plain.get("port", ""))
        or any(re.search(r"(?:password|pwd)\s*=", value, re.IGNORECASE) for value in plain.values())
    )
