"""The worked hour in tests/vectors."""

import json
import re

from eth_account import Account

from sledger.protocol.codec import decode
from sledger.protocol.records import SignedRecord
from sledger.protocol.signing import Domain, Key
from tests.support.shared import ROOT, shared


def development_key(number):
    """An account of the public mnemonic that every development chain funds."""
    Account.enable_unaudited_hdwallet_features()
    account = Account.from_mnemonic("test " * 11 + "junk", account_path=f"m/44'/60'/0'/0/{number}")
    return Key(bytes(account.key))


def published_example():
    """A record that another system published in this format."""
    text = re.search(r"\{.*?\}", shared("background/record.txt").read_text(), re.DOTALL)[0]
    return decode(SignedRecord, text, "example")


HOUR = json.loads((ROOT / "tests/vectors/hour.json").read_text())
DOMAIN = Domain(HOUR["domain"]["chainId"], HOUR["domain"]["verifyingContract"])
RECORDS = [decode(SignedRecord, json.dumps(vector["record"]), "vector") for vector in HOUR["records"]]
CUSTODIAN = development_key(1)
