"""Every signed type against eth-account, with the type as the docs publish it."""

import re
from dataclasses import replace

import pytest
from eth_abi import encode as abi_encode
from eth_account import Account
from eth_account.messages import encode_typed_data
from eth_keys import keys
from eth_utils import keccak

from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import ZERO_HASH, pack_id, unpack_id
from sledger.protocol.quotes import Quote, mask_of, positions_of
from sledger.protocol.records import SignedSupplement, Supplement, record_hash, sign_record, signed_values
from sledger.protocol.signing import CURVE_ORDER, Key, abi_words, recover
from sledger.wire.node_api import Credential, NodeIdentity
from tests.support.shared import ROOT
from tests.support.vectors import CUSTODIAN, DOMAIN, HOUR, RECORDS

DOCS = (ROOT / "docs/reference/formats.md").read_text() + (ROOT / "docs/reference/node-api.md").read_text()
WALLET, SALT, DIGEST = CUSTODIAN.address, b"\5" * 32, keccak(b"message")
NODE = NodeIdentity("https://node.example", DOMAIN.chain_id, DOMAIN.ledger)
QUOTE = Quote(
    1,
    DOMAIN.chain_id,
    DOMAIN.ledger,
    WALLET,
    "sled",
    (0, 2, 63),
    "cuda",
    900_001,
    600,
    450_007,
    17,
    SALT,
    b"",
)


def wallets_digest(domain_name, kind, *values, fields_of=None):
    published = re.search(rf"^    {fields_of or kind}\((.*)\)$", DOCS, re.MULTILINE)[1]
    fields = [dict(zip(("type", "name"), field.split(), strict=True)) for field in published.split(",")]
    message = {field["name"]: value for field, value in zip(fields, values, strict=True)}
    typed = encode_typed_data(HOUR["domain"] | {"name": domain_name}, {kind: fields}, message)
    return keccak(b"\x19\x01" + typed.header + typed.body)


def test_quote_digest__agrees_with_eth_account():
    values = WALLET, b"sled" + bytes(28), 0x8000_0000_0000_0005, "cuda", 900_001, 600, 450_007, 17, SALT

    assert QUOTE.digest() == wallets_digest("Sledger Leases", "Quote", *values)


def test_quote_escrow__half_a_gpu_hour__rounds_down():
    assert QUOTE.escrow == 450_000


def test_request_digest__agrees_with_eth_account():
    request = "POST", "/v1/passkeys", b"{}", SALT

    assert NODE.request_digest(*request) == wallets_digest("Sledger Node", "Request", NODE.url, *request)


def test_passkey_digest__agrees_with_eth_account():
    expected = wallets_digest("Sledger Node", "Passkey", NODE.url, WALLET, b"id", b"key")

    assert NODE.passkey_digest(WALLET, Credential(b"id", b"key")) == expected


def test_sign_record__supplement__is_signed_as_its_own_type_and_keeps_its_batch():
    values = signed_values(RECORDS[0])

    signed = sign_record(Supplement(*values), DOMAIN, CUSTODIAN, batch=7)

    digest = wallets_digest("Sledger", "Supplement", *values, fields_of="Record")
    assert record_hash(signed, DOMAIN) == digest != record_hash(RECORDS[0], DOMAIN)
    assert (signed.batch, signed.custodian, recover(digest, signed.signature)) == (7, WALLET, WALLET)
    assert decode(SignedSupplement, encode(signed), "file") == signed


def test_record_hash__other_custodian_or_signature__is_the_same():
    unsigned = replace(RECORDS[0], custodian=DOMAIN.ledger, signature=b"")

    assert record_hash(unsigned, DOMAIN) == record_hash(RECORDS[0], DOMAIN)


def test_key__several_secrets__signs_and_recovers_as_eth_account_does():
    parities = set()
    for secret in (keccak(bytes([number])) for number in range(8)):
        key, account = Key(secret), Account.from_key(secret)
        signature = bytes(account.unsafe_sign_hash(DIGEST).signature)
        assert (key.secret, key.address, key.sign(DIGEST)) == (secret, account.address, signature)
        assert recover(DIGEST, signature) == account.address
        parities.add(signature[64])
    assert parities == {27, 28}


def test_recover__other_encodings_of_a_good_signature__are_refused():
    good = CUSTODIAN.sign(DIGEST)
    mirrored = good[:32] + (CURVE_ORDER - int.from_bytes(good[32:64])).to_bytes(32) + bytes([55 - good[64]])
    other_v = [good[:64] + bytes([v]) for v in range(256) if v not in (27, 28)]

    for signature in (b"", good[:64], good + b"\0", mirrored, ZERO_HASH + good[32:], *other_v):
        assert recover(DIGEST, signature) is None


def test_recover__s_of_half_the_order__is_the_last_that_is_accepted():
    r, half = CUSTODIAN.sign(DIGEST)[:32], CURVE_ORDER // 2
    signer = keys.Signature(vrs=(0, int.from_bytes(r), half)).recover_public_key_from_msg_hash(DIGEST)

    assert recover(DIGEST, r + half.to_bytes(32) + b"\x1b") == signer.to_checksum_address()
    assert recover(DIGEST, r + (half + 1).to_bytes(32) + b"\x1b") is None


def test_abi_words__agrees_with_eth_abi():
    values = 2**256 - 1, SALT, True

    assert abi_words(*values) == abi_encode(["uint256", "bytes32", "bool"], values)


@pytest.mark.parametrize(("positions", "mask"), [((), 0), ((0,), 1), ((1, 3), 10), (range(64), 2**64 - 1)])
def test_mask_of__positions__are_its_bits(positions, mask):
    assert mask_of([*positions, *positions]) == mask
    assert positions_of(mask) == tuple(positions)


@pytest.mark.parametrize("text", ["a", "LAX", "IAD-40", "b" * 32])
def test_pack_id__any_length__is_a_solidity_bytes32(text):
    assert pack_id(text) == abi_encode(["bytes32"], [text.encode()])
    assert unpack_id(pack_id(text)) == text


def test_unpack_id__word_that_is_not_text__can_still_be_shown():
    assert unpack_id(b"a\xff" + bytes(30)) == "a\ufffd"
