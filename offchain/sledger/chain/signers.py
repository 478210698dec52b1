"""Keys: in Web3 Secret Storage files, as geth, Foundry and Ape write them, or held by a remote signer."""

import json
import re
import secrets
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from eth_account import Account
from eth_account.typed_transactions.typed_transaction import TypedTransaction
from hexbytes import HexBytes
from pydantic_core import from_json
from rlp.exceptions import RLPException

from sledger.errors import InputError, UnreachableError
from sledger.protocol.fields import parse_hex, to_hex
from sledger.protocol.records import (
    SIGNED_FIELDS,
    Correction,
    Record,
    SignedRecord,
    record_hash,
    sign_record,
    signed_values,
    with_signature,
)
from sledger.protocol.signing import CURVE_ORDER, Domain, Key, recover
from sledger.system.files import MIB, read_text, write_atomically
from sledger.system.http import Client, fetch_object, origin, scrubbed


def open_keystore(path: Path, password: str) -> Key:
    text = read_text(path)
    try:
        return Key(bytes(Account.decrypt(from_json(text), password)))
    except (ValueError, TypeError, LookupError, AttributeError, NotImplementedError) as error:
        if "MAC mismatch" in str(error):
            raise InputError(f"{path}: the password is wrong.") from None
        raise InputError(f"{path}: it is not a keystore. Make one with `sledger keygen keystore`.") from None


def create_keystore(path: Path, password: str) -> Key:
    key = Key(secrets.token_bytes(32))
    write_atomically(
        path, json.dumps(Account.encrypt(key.secret, password)).encode(), mode=0o600, replace=False
    )
    return key


_ANSWER_SECONDS = 20
# Web3Signer has only the second. Without a downstream node, it may fail in any way for the first.
_TYPED_DATA_METHODS = ("eth_signTypedData_v4", "eth_signTypedData")
_DOMAIN_FIELDS = "string name,string version,uint256 chainId,address verifyingContract"


class TransactionSigner(Protocol):
    address: str

    def sign_transaction(self, transaction: Mapping[str, Any]) -> bytes: ...


class Signer(TransactionSigner, Protocol):
    def sign_record(self, record: Record, domain: Domain, batch: int | None = None) -> SignedRecord: ...


class LocalSigner:
    def __init__(self, key: Key) -> None:
        self._key = key
        self.address = key.address

    def sign_record(self, record: Record, domain: Domain, batch: int | None = None) -> SignedRecord:
        return sign_record(record, domain, self._key, batch)

    def sign_transaction(self, transaction: Mapping[str, Any]) -> bytes:
        return bytes(Account.sign_transaction(dict(transaction), self._key.secret).raw_transaction)


class RemoteSigner:
    """Speaks JSON-RPC. Each answer is checked to be this key's signature of what was asked."""

    def __init__(
        self, url: str, address: str, token: str | None = None, client: Client | None = None
    ) -> None:
        self.address = address
        self._url = url
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._fetch = partial(
            fetch_object, url, limit=MIB, seconds=_ANSWER_SECONDS, headers=headers, client=client or Client()
        )
        self._token, self._methods = token, list(_TYPED_DATA_METHODS)

    def sign_record(self, record: Record, domain: Domain, batch: int | None = None) -> SignedRecord:
        answer = self._sign_typed(json.dumps(_typed_data(record, domain)))
        try:
            signature = _normalised(parse_hex(answer))
        except ValueError:
            signature = b""
        if recover(record_hash(record, domain), signature) != self.address:
            raise self._wrong("record")
        return with_signature(record, self.address, signature, batch)

    def sign_transaction(self, transaction: Mapping[str, Any]) -> bytes:
        spelled = {
            name: hex(value) if isinstance(value, int) else value for name, value in transaction.items()
        }
        answer = self._ask("eth_signTransaction", spelled | {"from": self.address})
        try:
            # Geth and Clef wrap the bytes in an object.
            raw = parse_hex(answer["raw"] if isinstance(answer, dict) else answer)
            signed = TypedTransaction.from_bytes(HexBytes(raw)).hash()
            if (
                signed == TypedTransaction.from_dict(dict(transaction)).hash()
                and Account.recover_transaction(raw) == self.address
            ):
                return raw
        except (ValueError, TypeError, LookupError, RLPException):
            pass
        raise self._wrong("transaction")

    def _sign_typed(self, typed_data: str) -> Any:
        """The method that worked is tried first from then on."""
        usual, other = self._methods
        try:
            return self._ask(usual, self.address, typed_data)
        except UnreachableError as error:
            try:
                answer = self._ask(other, self.address, typed_data)
            except UnreachableError as again:
                raise UnreachableError(" ".join(dict.fromkeys(map(str, (error, again))))) from None
        self._methods = [other, usual]
        return answer

    def _ask(self, method: str, *params: object) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            answer = self._fetch(body=json.dumps(request).encode())
        except UnreachableError as error:
            # Under TLS 1.3, a server that wants a certificate may just hang up.
            may_want_one = self._url.lower().startswith("https:") and not re.search(
                "certificate|HTTP", str(error)
            )
            raise UnreachableError(
                f"The signer at {error}{' Does it want a client certificate?' * may_want_one}"
            ) from None
        if "result" not in answer:
            said = str(answer).replace(self._token, "...") if self._token else str(answer)
            raise UnreachableError(
                f"The signer at {origin(self._url)} refused {method}: {scrubbed(said, self._url)!r}. "
                f"Check that it holds {self.address} and is unlocked."
            )
        return answer["result"]

    def _wrong(self, what: str) -> UnreachableError:
        return UnreachableError(
            f"The signer at {origin(self._url)} did not sign the {what} as asked. "
            f"Check that it holds {self.address}."
        )


def _typed_data(record: Record, domain: Domain) -> dict[str, Any]:
    def members(fields: str) -> list[dict[str, str]]:
        return [dict(zip(("type", "name"), field.split(), strict=True)) for field in fields.split(",")]

    # Numbers go as text, since a signer written in JavaScript would round a large one.
    values = [to_hex(value) if isinstance(value, bytes) else str(value) for value in signed_values(record)]
    values += [record.reason] if isinstance(record, Correction) else []
    fields = members(SIGNED_FIELDS[record.TYPE])
    return {
        "types": {"EIP712Domain": members(_DOMAIN_FIELDS), record.TYPE: fields},
        "primaryType": record.TYPE,
        "domain": {
            "name": "Sledger",
            "version": "1",
            "chainId": domain.chain_id,
            "verifyingContract": domain.ledger,
        },
        "message": dict(zip((member["name"] for member in fields), values, strict=True)),
    }


def _normalised(signature: bytes) -> bytes:
    """Hardware gives `v` as 0 or 1, and a key service may give either `s`."""
    if len(signature) != 65 or signature[64] not in (0, 1, 27, 28):
        return signature
    s, parity = int.from_bytes(signature[32:64]), signature[64] % 27
    if CURVE_ORDER // 2 < s < CURVE_ORDER:
        s, parity = CURVE_ORDER - s, 1 - parity
    return signature[:32] + s.to_bytes(32) + bytes([27 + parity])
