"""Bearer tokens, each of which reaches one tenant. Only their hashes are stored."""

import secrets
from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import Connection, select

from sledger.allocations.exact import format_time
from sledger.allocations.schema import tokens
from sledger.errors import InputError

_ID_LENGTH = 12


class Token(NamedTuple):
    id: str
    tenant: str
    made_at: str


def issue(db: Connection, tenant: str, now: int) -> str:
    token = f"sledger_{secrets.token_urlsafe(32)}"
    db.execute(tokens.insert().values((_digest(token), tenant, now)))
    return token


def tenant_of(db: Connection, token: str) -> str | None:
    tenant: str | None = db.scalar(select(tokens.c.tenant).filter_by(digest=_digest(token)))
    return tenant


def read_tokens(db: Connection) -> list[Token]:
    found = db.execute(select(tokens).order_by(tokens.c.made_at, tokens.c.digest))
    return [Token(row.digest[:_ID_LENGTH], row.tenant, format_time(row.made_at)) for row in found]


def revoke(db: Connection, token_id: str) -> None:
    named = tokens.delete().where(tokens.c.digest.startswith(token_id, autoescape=True))
    if len(token_id) != _ID_LENGTH or not db.execute(named).rowcount:
        raise InputError("No token has that id. `sledger allocations token list` shows the ids.")


def _digest(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()
