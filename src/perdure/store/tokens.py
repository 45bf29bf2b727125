"""The tokens of the HTTP API. Only their hashes are stored: a token is random, so a fast hash is enough."""

import hashlib
from typing import NamedTuple

from perdure.store.dialect import Connection


class Token(NamedTuple):
    id: str
    user: str
    is_admin: bool
    created_at: float


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def add(connection: Connection, token: Token, hashed: str) -> None:
    connection.run("INSERT INTO perdure_tokens VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", *token, hashed)


def every(connection: Connection) -> list[Token]:
    rows = connection.run("SELECT id, owner, is_admin, created_at FROM perdure_tokens ORDER BY created_at")
    return list(map(Token._make, rows))


def find(connection: Connection, hashes: list[str]) -> dict[str, Token]:
    rows = connection.run("SELECT * FROM perdure_tokens WHERE hash = ANY(?)", hashes)
    return {row[-1]: Token._make(row[:-1]) for row in rows}


def remove(connection: Connection, ids: list[str]) -> None:
    connection.run("DELETE FROM perdure_tokens WHERE id = ANY(?)", ids)
