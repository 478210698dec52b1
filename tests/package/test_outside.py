"""The demo's two stories, on a chain that is not for development, with every trouble at once."""

import random
import time

import pytest

from sledger.demo.chain import anvil
from sledger.protocol.units import HOUR
from tests.support.outside import KEY, outside

EVERY_TROUBLE = {
    "seed": 14,
    "limit_every": 7,
    "limits_vary": True,
    "largest_batch": 3,
    "error_share": 0.03,
    "lost_share": 0.2,
    "nethermind": True,
    "lag_calls": 6,
    "logs_from": 18,
    "log_range": 10,
    "log_times": False,
    "indexing_share": 0.2,
    "besu": True,
    "halt_share": 0.15,
    "l1_gas": 10_000,
    "l1_gas_then": 9_000_000,
    "l1_fee": 10**12,
    "usdc": True,
}


@pytest.mark.parametrize(
    ("story", "expired"), [(["--machines", 2, "--hours", 3], True), (["--market"], False)]
)
def test_demo__every_trouble_at_once__ends_with_the_same_records_and_balances(
    sledger, tmp_path, monkeypatch, story, expired
):
    now = int(time.time())

    def play(**troubles):
        monkeypatch.setattr("secrets.token_bytes", random.Random(1).randbytes)
        with (
            anvil(now - HOUR, "--chain-id", "8453") as url,
            outside(url, stalled_at=0) as stalled,
            outside(url, **troubles) as proxy,
        ):
            # Time moves only when the story moves it.
            proxy.direct("anvil_setBlockTimestampInterval", 0)
            proxy.direct("evm_mine", now + HOUR)
            result = sledger(
                "demo",
                *story,
                "--out",
                tmp_path,
                "--json",
                "--rpc",
                f"{stalled.url},{proxy.url}" if troubles else url,
            )
        assert (result.code, KEY in result.out + result.err) == (0, False), result.err
        files = {path: path.read_bytes() for path in (tmp_path / "bundles").rglob("*.json")}
        return result.json, files, proxy.troubles

    told, files, _ = play()
    told_again, files_again, troubles = play(**EVERY_TROUBLE, expired=expired)

    assert (told_again, files_again) == (told, files)
    assert troubles.keys() >= {
        "limit",
        "error",
        "lost",
        "lag",
        "pruned",
        "range",
        "indexing",
        "halt",
        "stale gas",
        "l1 fee",
    }
