"""Secrets kept in files, so that they reach no command line and no configuration."""

import re
import secrets
from pathlib import Path

from sledger.errors import InputError
from sledger.system.files import read_text, write_atomically


def read_password(path: Path) -> str:
    return read_text(path).rstrip("\r\n")


def read_token(path: Path) -> str:
    """One that can stand in an HTTP header."""
    token = read_password(path).strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"{path}: it should hold one token, with no spaces, and nothing else.")
    return token


def read_secret(path: Path) -> bytes:
    digits = read_password(path).strip().removeprefix("0x")
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digits) or not int(digits, 16):
        raise InputError(f"{path}: it should hold 64 hex digits. Make one with `sledger keygen`.")
    return bytes.fromhex(digits)


def create_secret(path: Path) -> bytes:
    secret = secrets.token_bytes(32)
    write_atomically(path, f"{secret.hex()}\n".encode(), mode=0o600, replace=False)
    return secret


def create_token(path: Path) -> None:
    write_atomically(path, f"{secrets.token_urlsafe()}\n".encode(), mode=0o600, replace=False)
