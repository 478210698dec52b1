"""Keys in Web3 Secret Storage files, as geth, Foundry and Ape write them."""

import json
import secrets
from pathlib import Path

from eth_account import Account

from sledger.errors import InputError
from sledger.protocol.signing import Key
from sledger.system.files import read_text, write_atomically


def open_keystore(path: Path, password: str) -> Key:
    text = read_text(path)
    try:
        return Key(bytes(Account.decrypt(text, password)))
    except (ValueError, TypeError, LookupError, AttributeError, NotImplementedError, RecursionError) as error:
        if "MAC mismatch" in str(error):
            raise InputError(f"{path}: the password is wrong.") from None
        raise InputError(f"{path}: it is not a keystore. Make one with `sledger keygen keystore`.") from None


def create_keystore(path: Path, password: str) -> Key:
    key = Key(secrets.token_bytes(32))
    write_atomically(
        path, json.dumps(Account.encrypt(key.secret, password)).encode(), mode=0o600, replace=False
    )
    return key
