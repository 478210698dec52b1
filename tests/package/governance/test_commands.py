import json

import pytest
from PIL import ExifTags, Image

from sledger.demo.site import SITE, new_key
from sledger.errors import RefusedError
from sledger.governance.sending import _checksum_text
from sledger.protocol.fields import keccak, to_hex
from sledger.protocol.units import format_time
from tests.support.market import FIRST, FUNDS
from tests.support.safe import Safe
from tests.support.sites import execute_safe_file, write_keystore


@pytest.fixture
def run(sledger, site, tmp_path):
    """Runs a command, sent by the key `by` if there is one."""

    def run(*arguments, by=None):
        signing = []
        if by:
            keystore = write_keystore(tmp_path / "keystore.json", by)
            signing = ["--keystore", keystore, "--password-file", tmp_path / "password.txt"]
        return sledger(*arguments, *signing, *site.options, "--json")

    return run


def events(result):
    assert result.code == 0, result.err
    return [event for transaction in result.json["transactions"] for event in transaction["events"]]


def key_states(run):
    return [row["state"] for row in run("key", "list", SITE).json["keys"]]


def machines_file(tmp_path, count):
    rows = [f"new-{number},4,H100,0x{number + 1:040},SN-{number}\n" for number in range(count)]
    (tmp_path / "machines.csv").write_text("machine_id,gpus,model,meter_key,serials\n" + "".join(rows))
    return tmp_path / "machines.csv"


def test_site_add__past_first_hour__shows_that_it_was_moved_up(run, site):
    operator, key = new_key().address, new_key().address

    added = run(
        "site",
        "add",
        "SJC-1",
        "--operator",
        operator,
        "--key",
        key,
        "--first-hour",
        "2020-01-01",
        by=site.governance,
    )

    assert events(added)[0] == {
        "event": "SiteAdded",
        "site": "SJC-1",
        "firstHour": format_time(site.first_hour),
    }
    assert (
        run("site", "show", "SJC-1").json.items()
        >= {"operator": operator, "key": None, "nextKey": key}.items()
    )


def test_key__rotate_accept_suspend_resume_revoke__is_listed_at_each_step(run, site):
    steps = [
        (("rotate", SITE, site.keys[1].address), site.governance, ["current", "named"]),
        (("accept", SITE), site.keys[1], ["replaced", "current"]),
        (("suspend", SITE), site.operator, ["replaced", "suspended"]),
        (("resume", SITE), site.governance, ["replaced", "current"]),
        (
            ("revoke", site.keys[0].address, "--since", "2026-09-27T11:00Z"),
            site.governance,
            ["revoked", "current"],
        ),
    ]

    for arguments, sender, states in steps:
        assert events(run("key", *arguments, by=sender))
        assert key_states(run) == states


def test_machine_enrol__again_with_more_rows__sends_only_the_new_in_batches(run, site, tmp_path):
    run("machine", "enrol", SITE, machines_file(tmp_path, 3), by=site.governance)

    result = run("machine", "enrol", SITE, machines_file(tmp_path, 30), by=site.governance)

    enrolled = [event for event in events(result) if event["event"] == "MachineEnrolled"]
    assert (len(result.json["transactions"]), len(enrolled), enrolled[0]["serials"]) == (2, 27, ["SN-3"])
    assert len(run("machine", "list", SITE).json["machines"]) == 32


def test_machine_enrol__id_with_other_details_or_a_custodians_key__sends_nothing(run, site, tmp_path):
    path = machines_file(tmp_path, 2)
    text = path.read_text()

    for old, new, said in (
        ("new-1", "SIM-0001", "never reused"),
        (f"0x{2:040}", site.keys[0].address, "custodian key"),
    ):
        path.write_text(text.replace(old, new))
        assert said in run("machine", "enrol", SITE, path, by=site.governance).err
    assert site.contracts.registry.site(SITE).machine_count == 2


def test_machine__retire_set_meter_and_status__show_in_the_list(run, site):
    meter, last_hour = new_key().address, format_time(site.hour_start(5))

    run("machine", "retire", "SIM-0001", "--last-hour", last_hour, by=site.governance)
    run("machine", "set-meter", "SIM-0001", meter, by=site.governance)
    run("machine", "status", "SIM-0001", "GPU-Fault", by=site.operator)

    listed = run("machine", "list", SITE).json["machines"][0]
    assert listed.items() >= {"lastHour": last_hour, "meterKey": meter, "status": "gpu-fault"}.items()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_machine_inspect__with_a_photo__publishes_it_upright_and_without_its_location(
    run, site, kubo, tmp_path, kind
):
    photo, notes = tmp_path / "the seal é.jpg", Image.Exif()
    notes[ExifTags.Base.Orientation] = 6
    notes[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "private"}
    inspect = "machine", "inspect", "SIM-0001", "broken", "--photo", photo, "--kubo", kubo.api
    photo.write_text("private")
    assert "Save it as a JPEG" in run(*inspect, by=site.operator).err
    Image.new("RGB", (3, 2)).save(photo, kind, exif=notes, xmp=b"private", comment="private")
    assert b"private" in photo.read_bytes()

    logged = events(run(*inspect, by=site.operator))

    assert [(event["event"], event.get("status")) for event in logged] == [
        ("SealInspected", None),
        ("StatusLogged", "seal-broken"),
    ]
    kubo.run("get", f"{logged[0]['photos']}/the seal é.jpg", "--output", published := tmp_path / "published")
    assert b"private" not in published.read_bytes()
    with Image.open(published) as picture:
        assert (picture.size, picture.format) == ((2, 3), kind)


def test_machine_status__control_codes_in_a_note__do_not_reach_the_terminal(sledger, site, tmp_path):
    signing = (
        "--keystore",
        write_keystore(tmp_path / "op.json", site.operator),
        "--password-file",
        tmp_path / "password.txt",
    )

    result = sledger(
        "machine", "status", "SIM-0001", "maintenance", "--note", "a\x1b[2Jb", *signing, *site.options
    )

    assert r"note=a\x1b[2Jb" in result.out


def test_safe_file__each_action__sends_nothing_and_takes_effect_when_executed(run, site, tmp_path):
    safe, registry = site.funded_key().address, site.contracts.registry
    run("ownership", "offer", safe, by=site.governance)
    actions = [
        ("ownership", "accept"),
        ("site", "add", "SJC-1", "--operator", site.operator.address, "--key", new_key().address),
        ("machine", "enrol", "SJC-1", machines_file(tmp_path, 26)),
        ("machine", "retire", "new-0"),
        ("machine", "inspect", "new-1", "broken"),
        ("key", "suspend", SITE),
        ("key", "rotate", SITE, site.keys[1].address),
        ("key", "revoke", site.keys[0].address, "--since", "2026-09-27"),
    ]

    for number, action in enumerate(actions):
        block = site.chain.node.web3.eth.block_number
        written = run(*action, "--safe-file", tmp_path / f"safe{number}.json")
        assert (written.code, site.chain.node.web3.eth.block_number) == (0, block), written.err
        for name in written.json["files"]:
            execute_safe_file(site, tmp_path / name)

    assert (registry.owner(), registry.site("SJC-1").machine_count, key_states(run)) == (
        safe,
        26,
        ["revoked", "named"],
    )
    assert (registry.machine("new-0").last_hour is not None, registry.machine("new-1").status) == (
        True,
        "seal-broken",
    )


def test_safe_file__a_real_safe__accepts_ownership_and_rotates_and_revokes_a_key(run, site, tmp_path):
    safe, registry, (old, new) = Safe(site), site.contracts.registry, site.keys

    def written(*command):
        return run(*command, "--safe-file", tmp_path / f"{command[1]}.json").json["files"][0]

    site.chain.send(registry.functions.transferOwnership(safe.address), site.governance)
    accept = written("ownership", "accept")
    with pytest.raises(RefusedError):
        safe.execute(accept, signers=1)
    safe.execute(accept)
    assert registry.owner() == safe.address
    assert run("key", "rotate", SITE, new.address, by=site.governance).code == 2

    safe.execute(written("key", "rotate", SITE, new.address))
    run("key", "accept", SITE, by=new)
    safe.execute(written("key", "revoke", old.address, "--since", "2026-09-27T11:00Z"))

    assert (registry.site(SITE).key, key_states(run)) == (new.address, ["revoked", "current"])


def test_safe_file__no_safe_named__is_for_whoever_has_the_role(run, site, tmp_path):
    def written_for(name, *safe):
        result = run("key", "suspend", SITE, "--safe-file", tmp_path / name, *safe)
        return result.err or result.json["safe"]

    assert written_for("usual.json") == site.operator.address
    assert written_for("named.json", "--safe", site.governance.address) == site.governance.address
    assert "is not the operator" in written_for("stranger.json", "--safe", new_key().address)


def test_safe_file__has_the_builders_checksum_and_is_never_overwritten(run, tmp_path):
    run("key", "suspend", SITE, "--safe-file", tmp_path / "safe.json")
    batch = json.loads((tmp_path / "safe.json").read_text())
    checksum, batch["meta"]["name"] = batch["meta"].pop("checksum"), None

    assert _checksum_text({"b": [1, "é"], "a": None}) == '{["a","b"]null,[1,"é"],}'
    assert checksum == to_hex(keccak(_checksum_text(batch).encode()))
    assert "it exists" in run("machine", "retire", "SIM-0001", "--safe-file", tmp_path / "safe.json").err


def test_command__that_cannot_succeed__exits_2_with_the_cause(run, site, tmp_path):
    (tmp_path / "wrong.txt").write_text("wrong")
    keystore = write_keystore(tmp_path / "operator.json", site.operator)
    wrong_password = ("--password-file", tmp_path / "wrong.txt")
    meter, accounts = (
        site.meter_keys[0].address,
        ("--operator", new_key().address, "--key", new_key().address),
    )
    results = {
        "is not governance": run("key", "rotate", SITE, new_key().address, by=site.operator),
        "is not the operator": run("key", "suspend", SITE, by=site.keys[0]),
        "no site sim-1": run("key", "list", "sim-1"),
        "has passed": run("machine", "retire", "SIM-0001", "--last-hour", "2025-01-01", by=site.governance),
        "no machine absent": run("machine", "retire", "absent", by=site.governance),
        "has served as a custodian key": run(
            "key", "rotate", SITE, site.keys[0].address, "--safe-file", tmp_path / "x"
        ),
        "Check its date": run(
            "key", "revoke", site.keys[0].address, "--since", "2025-09-27", by=site.governance
        ),
        "over a year away": run(
            "site", "add", "X", *accounts, "--first-hour", "2062-01-01", by=site.governance
        ),
        "Make SIM-0002 one of its own": run("machine", "set-meter", "SIM-0002", meter, by=site.governance),
        "is a meter key of SIM-0001": run("key", "rotate", SITE, meter, by=site.governance),
        "not UTF-8": run("machine", "status", "SIM-0001", "retired", "--note", "\udce9", by=site.operator),
        "--safe goes with": run("key", "suspend", SITE, "--safe", meter, by=site.operator),
        "either --keystore": run("key", "suspend", SITE),
        "Give --kubo": run("machine", "inspect", "SIM-0001", "intact", "--photo", keystore, by=site.operator),
        "the password is wrong": run("key", "suspend", SITE, "--keystore", keystore, *wrong_password),
        "it is not a keystore": run("key", "suspend", SITE, "--keystore", site.deployment, *wrong_password),
    }

    assert {
        said: result.err for said, result in results.items() if result.code != 2 or said not in result.err
    } == {}
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("from_a_safe", [False, True])
def test_set_operator__site_on_the_market__evicts_the_bond_and_so_ends_its_rental(
    sledger, shop, tmp_path, from_a_safe
):
    rental, command = shop.renter.book(FIRST, 1, 3, FUNDS), ("site", "set-operator", SITE)
    sending = (
        [*shop.site.options, "--safe-file", tmp_path / "safe.json"]
        if from_a_safe
        else shop.signing("governance")
    )
    assert sledger(*command, shop.provider.address, *shop.signing("governance")).code == 0
    assert shop.market.bond(SITE).until == 0

    assert sledger(*command, new_key().address, *sending).code == 0
    for path in sorted(tmp_path.glob("safe-*.json")):
        execute_safe_file(shop.site, path)

    assert shop.market.bond(SITE).until > 0
    shop.site.advance_to(shop.site.hour_start(3))
    shop.keep()
    assert shop.market.rental(rental).closure == "listing changed"
    assert shop.market.balance(shop.renter.address) == (FUNDS, 0)
