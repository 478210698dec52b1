import pytest

from sledger.billing.agreements import read_agreements
from sledger.custodian.config import CustodianConfig, configuration
from sledger.holders import holder_id
from sledger.system.config import read_toml
from sledger.system.secrets import read_secret
from sledger.system.typed import parse_hour


@pytest.fixture
def contract(sledger, tmp_path, monkeypatch):
    """`sledger contract`, beside the configuration that `init` writes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custodian.toml").write_text(
        configuration("IAD-4", "deployment.json", "http://127.0.0.1:8545")
    )
    (tmp_path / "lease.pdf").write_bytes(b"%PDF made up")
    sledger("keygen", "holders", "holders.key")
    return lambda *arguments: sledger("contract", *arguments, "--config", "custodian.toml")


def add(contract, *options):
    terms = {"--account": "research", "--rate": "0.90", "--from": "2027-01-01T00"}
    terms |= dict(zip(options[::2], options[1::2], strict=True))
    return contract("add", "lease.pdf", *(word for pair in terms.items() for word in pair), "--json")


def rate_at(tmp_path, hour):
    holder = holder_id(read_secret(tmp_path / "holders.key"), "research")
    terms = read_agreements(tmp_path / "contracts.toml").terms_at(parse_hour(hour)).get(holder)
    return terms and terms.rate_usdc_per_gpu_hour


def test_config__no_listen__binds_to_loopback(contract, tmp_path):
    path = tmp_path / "custodian.toml"
    path.write_text(path.read_text().replace("listen =", "# listen ="))

    assert read_toml(CustodianConfig, path).listen == ("127.0.0.1", 8710)


def test_add__gives_a_salt_from_which_the_tenant_gets_the_ref(contract, sledger, tmp_path):
    added = add(contract).json
    (tmp_path / "salt.txt").write_text(added["salt"] + "\r\n")

    assert sledger("contract", "ref", "lease.pdf", "--salt-file", "salt.txt", "--json").json == {
        "tenantRef": added["tenantRef"]
    }
    assert (tmp_path / "contracts.toml").stat().st_mode & 0o777 == 0o600
    assert added["salt"] not in contract("list").out


def test_end_and_add__change_the_rate_from_a_whole_hour_and_keep_comments(contract, tmp_path):
    add(contract)
    path = tmp_path / "contracts.toml"
    path.write_text("# Agreed by phone\n" + path.read_text())

    contract("end", "lease", "2027-02-01T09")
    add(contract, "--name", 'new "rate"', "--rate", "1.25", "--from", "2027-02-01T09")

    hours = ("2026-12-31T23", "2027-01-01T00", "2027-02-01T08", "2027-02-01T09")
    assert [rate_at(tmp_path, hour) for hour in hours] == [None, 900_000, 900_000, 1_250_000]
    assert path.read_text().startswith("# Agreed by phone\n")
    assert [row["name"] for row in contract("list", "--json").json["contracts"]] == ["lease", 'new "rate"']


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ((), "already has an agreement named"),
        (("--name", "second"), "bill one account in the same hours"),
        (("--name", "second", "--from", "2026-01-01", "--until", "2025-01-01"), "end is not after start"),
        (("--name", "second", "--rate", "900000"), "not base units"),
    ],
)
def test_add__wrong__is_refused_and_leaves_the_file(contract, tmp_path, options, said):
    add(contract)
    before = (tmp_path / "contracts.toml").read_bytes()

    result = add(contract, *options)

    assert (result.code, (tmp_path / "contracts.toml").read_bytes()) == (2, before)
    assert said in result.err


def test_read__rate_typed_as_a_bare_number__is_exact(contract, tmp_path):
    add(contract)
    path = tmp_path / "contracts.toml"
    path.write_text(path.read_text().replace('"0.90"', "0.7992"), encoding="utf-8-sig", newline="\r\n")

    assert rate_at(tmp_path, "2027-01-01") == 799_200


def test_read__one_ref_at_two_rates__is_refused(contract, tmp_path):
    first = add(contract).json["tenantRef"]
    second = contract("add", "lease.pdf", "--account", "b", "--rate", "2", "--name", "b", "--json").json[
        "tenantRef"
    ]
    path = tmp_path / "contracts.toml"
    path.write_text(path.read_text().replace(second, first))

    assert "one tenant_ref two rates" in contract("list").err
