"""Opens what a release stored and carries on from it: python -m tests.release.tour VERSION [CHAPTER...]

The release took this tour too, and its answers are what today's are compared with. Each chapter starts from a
fresh copy of the stored data. The tour has a process of its own, since it forks one for each service.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import traceback
from collections import defaultdict
from contextlib import ExitStack, chdir
from importlib.metadata import version
from pathlib import Path

import psycopg

from sledger.allocations import Allocations, Query, Reading
from sledger.audit import Verifier
from sledger.market import Contracts, Provider, Renter, open_keystore
from tests.release import surface
from tests.release.answers import EVERYTHING
from tests.release.stage import NODE_URL, PASSWORD, Stage, address, row_counts, write_keystore
from tests.release.story import DATABASES, END, HOUR, LAST_HOUR, MINUTE
from tests.support.devices import snmp_agent
from tests.support.postgres import postgres_server
from tests.support.programs import wait_for

ARCHIVE = "stored.tar.xz"

_IS_FIRST_RELEASE = version("sledger") == "0.1.0"
_SOURCE = "--bundles bundles --json"
_AUDIT = f"{_SOURCE} --jobs 1"
_POSTGRES = "postgresql://sledger@127.0.0.1:@postgres"


def bundles(stage):
    for hour in ("2026-09-28T22", "2026-09-29T00"):
        stage.ask(f"verify bundles/SIM-1/{hour} --json")
    stage.ask(f"verify --site SIM-2 --hour 2026-09-28T23 {_SOURCE}")
    stage.ask(f"verify --site SIM-1 --batch 1 {_SOURCE}")
    stage.ask(f"verify --machine SIM-B --hour 2026-09-28T22 {_SOURCE}")
    stage.ask("verify bundles/SIM-1/2026-09-28T23/SIM-A.json --json")
    stage.ask("verify bundles/SIM-1/supplements-000001/SIM-B@2026-09-28T22.json --json")
    stage.ask(f"audit SIM-1 {_AUDIT}")
    stage.ask(f"audit SIM-1 --quick {_AUDIT}")
    stage.ask(f"audit SIM-2 --day 2026-09-29 --models models.toml {_AUDIT}")
    stage.ask(f"statement machines SIM-1 --day 2026-09-28 --index index.db {_AUDIT}")
    tenant = "research.txt --salt-file research.salt"
    stage.ask(f"statement tenant SIM-1 {tenant} --day 2026-09-28 --invoice 7.20 --index index.db {_AUDIT}")
    stage.ask(f"contract ref {tenant} --json")

    verifier = Verifier("deployment.json", os.environ["SLEDGER_RPC"], bundles="bundles")
    report = verifier.machine_hour("SIM-A", "2026-09-28T22")
    shown = {"outcome": report.outcome, "valid": report.valid, "calldata": report.calldata}
    stage.answers.keep("Verifier.machine_hour", None, shown | {"checks": [*map(_fields, report.checks)]})


def services(stage):
    """Both custodians and their meters go on, and the hour that was under way is posted and audited."""
    meters, custodians = ("meter-a", "meter-b", "meter-m"), ("custodian-1", "custodian-2")
    stage.ask("contract list --config custodian-1/custodian.toml --json")
    _finish_the_hour(stage, meters, custodians, batch=2)
    stage.ask(f"verify --site SIM-1 --hour 2026-09-29T01 {_SOURCE}")
    stage.ask(f"verify --machine SIM-B --hour 2026-09-29T00 {_SOURCE}")
    stage.ask(f"audit SIM-1 --index index.db {_AUDIT}")
    stage.ask(f"statement machines SIM-1 --day 2026-09-29 --index index.db {_AUDIT}")
    stage.ask(f"verify --site SIM-2 --hour 2026-09-29T01 {_SOURCE}")


def _finish_the_hour(stage, meters, custodians, batch=None):
    def statuses(*varies):
        for meter in meters:
            stage.ask(f"meter status --config {meter}/meter.toml --json", varies=varies)
        for custodian in custodians:
            line = f"custodian status --config {custodian}/custodian.toml --clock-file clock --json"
            stage.ask(line, varies=["leader"])

    statuses()
    with ExitStack() as running:
        for custodian in custodians:
            running.enter_context(stage.custodian(custodian))
        for meter in meters:
            running.enter_context(stage.meter(meter))
        stage.sample(meters, *(LAST_HOUR + minute * MINUTE for minute in (25, 59, 60)))
        stage.wait_for_delivery(meters)
        stage.set_time(stage.now + 30)
        for custodian in custodians:
            stage.wait_for_post(custodian, LAST_HOUR + HOUR)
        if batch:
            stage.wait_for_batch(custodians[0], batch)
            for role, folder in (("meter", meters[0]), ("custodian", custodians[0])):
                line = f"{role} doctor --config {folder}/{role}.toml --clock-file clock --json"
                stage.ask(line, varies=[EVERYTHING], exits=(0, 1))
            stage.watch(meters[0])
            stage.watch(f"{custodians[0]}-monitor")
            upload = {"version": 1, "machineId": "SIM-A", "hourStart": "2026-09-29T02:00:00Z", "offset": 0}
            upload |= {"samples": [], "end": None}
            stage.visit(custodians[0], "POST /v1/samples", upload, varies=["run", "oldestHeld"])
    statuses("custodian", "lastDelivery", "skewSeconds")


def settlement(stage):
    stage.ask("settlement terms SIM-1 --json")
    stage.ask("settlement show SIM-1 --month 2026-09 --json")
    stage.ask("settlement credit @owner --json")
    stage.ask("settlement pay SIM-1 0.50 --day 2026-09-28 --json", by="tenant")
    stage.ask("settlement withdraw --json", by="owner")
    stage.answers.keep("the owner's tokens", None, _tokens(stage, "owner"))
    payees = "--owner @owner --power-payee @owner --fee-payee @owner"
    stage.ask(
        f"settlement set-terms SIM-1 {payees} --tariff 0.2 --max-wh 900 --fee 5 --json", by="governance"
    )
    stage.set_time(END + 16 * 24 * HOUR)
    stage.ask("settlement close SIM-1 --day 2026-09-29 --json", by="stranger")


def old_market(stage):
    """Its bookings show, and all that they do not lock can be taken out."""
    for line in (
        "market terms",
        "market prices --index index.db",
        "offer list --index index.db",
        "bond show SIM-2",
        "vault show @renter",
        "lease list",
        "lease show 1",
        "rental list",
        "rental show 2",
    ):
        stage.ask(f"{line} --json")
    stage.ask("vault withdraw --json", by="renter")
    stage.ask("bond unbond SIM-2 --json", by="operator")
    stage.set_time(END + 9 * 24 * HOUR)
    stage.ask("bond collect SIM-2 --json", by="operator")
    stage.ask("vault withdraw --json", by="operator")
    for person in ("renter", "operator"):
        stage.answers.keep(f"the {person}'s tokens", None, _tokens(stage, person))


def new_market(stage):
    """A market is deployed beside the stored Ledger. The site's services go on with it, and are paid."""
    _deploy_a_market(stage)
    for person, line in (
        ("operator", "vault mint 600"),
        ("operator", "vault deposit 600"),
        ("renter", "vault deposit 100 --permit"),
        ("operator", "bond add SIM-2 500"),
        ("operator", "bond agent SIM-2 @agent"),
        ("operator", "offer set SIM-2 'NVIDIA L40S' --capacity 4 --rate 0.7992"),
    ):
        stage.ask(f"{line} --json", by=person)
    if not _IS_FIRST_RELEASE:
        stage.do(f"offer set SIM-2 'NVIDIA L40S' --node-url {NODE_URL}", by="operator")
    _serve_a_renter(stage)

    line = "lease quote SIM-M --renter @renter --positions 2 --image busybox --for 10m --out next.json --json"
    stage.ask(line, by="operator", varies=["salt", "signature"])
    stage.ask("lease inspect next.json --index index.db --json")
    stage.ask("lease open next.json --json", by="renter")
    stage.ask("lease ready 2 --json", by="operator")
    stage.ask("rental quote SIM-M --gpus 1 --term 3h --index index.db --json")
    stage.ask("rental book SIM-M --gpus 1 --term 1h --max-total 1 --json", by="renter")
    contracts = Contracts.open(Path("deployment.json"), os.environ["SLEDGER_RPC"])
    renter = Renter(contracts, open_keystore(Path("keys/renter.json"), PASSWORD))
    provider = Provider(contracts, open_keystore(Path("keys/operator.json"), PASSWORD))
    renter.deposit(10_000_000)
    lease = renter.open_lease(
        provider.quote_lease(renter.address, "SIM-M", gpus=1, image="busybox", seconds=1200)
    )
    stage.answers.keep("Renter.open_lease", None, [lease, contracts.market.lease(lease).escrow])

    _finish_the_hour(stage, ["meter-m"], ["custodian-2"])
    stage.ask(f"lease expire {lease} --json", by="stranger")
    stage.ask(f"market keep SIM-2 {_SOURCE}", by="stranger", varies=[EVERYTHING])
    stage.ask("lease show 2 --json")
    stage.ask("bond agent SIM-2 --dismiss --json", by="operator")
    stage.ask("vault withdraw --json", by="operator")
    stage.ask("site set-operator SIM-2 @stranger --json", by="governance", varies=[EVERYTHING])
    stage.ask("bond evict SIM-2 --json", by="stranger")


def _deploy_a_market(stage):
    path = Path("deployment.json").absolute()
    # 0.1.0 adds a market only to a file that has none.
    if _IS_FIRST_RELEASE:
        deployment = json.loads(path.read_text())
        for name in ("Leases", "Rentals", "Challenges", "Market"):
            del deployment["contracts"][name]
        path.write_text(json.dumps(deployment))
    options = stage.fill("--network http://127.0.0.1:@chain --market --treasury @governance").split()
    command = [Path(sys.executable).with_name("ape"), "run", "deploy", *options, "--out", path]
    subprocess.run(command, cwd=Path(sys.prefix).parent, stdout=sys.stderr, check=True)
    # 0.1.0 cannot move a node's data to a new market. `test_old_market.py` does that.
    for folder in ("node-data", "workspaces"):
        shutil.rmtree(f"node/{folder}")


def governance(stage):
    for line in ("site show SIM-1", "key list SIM-1", "machine list SIM-1"):
        stage.ask(f"{line} --json")
    write_keystore("keys/new.json", "new")
    stage.rpc("anvil_setBalance", address("new"), hex(10**18))
    for person, line in (
        ("governance", "machine enrol SIM-1 SIM-1.csv"),
        ("governance", "machine enrol SIM-2 SIM-2.csv"),
        ("governance", "machine enrol SIM-1 more-machines.csv"),
        ("governance", "machine set-meter SIM-A @new-meter"),
        ("governance", "machine retire SIM-B"),
        ("operator", "machine status SIM-A maintenance --note 'New fans'"),
        ("operator", "machine inspect SIM-A broken"),
        ("operator", "key suspend SIM-1"),
        ("governance", "key resume SIM-1"),
        ("governance", "key rotate SIM-1 @new"),
        ("new", "key accept SIM-1"),
        ("governance", "key revoke @custodian-1b --since 2026-09-29T00:30"),
        ("governance", "site add SIM-4 --operator @operator --key @custodian-4"),
        (None, "ownership offer @owner --safe-file offer.json"),
        ("governance", "ownership offer @owner"),
        ("owner", "ownership accept"),
    ):
        stage.ask(f"{line} --json", by=person)
    stage.ask(f"audit SIM-1 --index index.db {_AUDIT}")


def _serve_a_renter(stage):
    admin, now = "--token-file node/admin-token.txt --json", ["openedAt", "closedAt", "revokedAt", "addedAt"]
    with stage.service("node run --config node/node.toml", "node"):
        stage.wait_for_offer()
        stage.ask("gpus --json")
        stage.with_passkey("rent --image busybox --for 10m --yes --no-shell --json", by="renter")
        stage.with_passkey("shell 1 --wallet @renter -- echo the service key and passkey work")
        stage.ask(f"access list {admin}", varies=now)
        stage.ask(f"access shells 1 {admin}", varies=now)
        stage.ask("access shells 1 --json", by="renter", varies=now)
        (passkey,) = stage.ask("passkey list --json", by="renter", varies=now)["passkeys"]

        stage.ask("node status --config node/node.toml --json")
        stage.ask("node doctor --config node/node.toml --json")
        stage.ask(
            "access open 1 --wallet @renter --wallet @tenant --out 1.key --json", by="renter", varies=now
        )
        stage.ask(f"passkey remove {passkey['id']} --json", by="renter")
        stage.with_passkey("passkey add --json", by="renter", varies=now)
        stage.visit("node", "GET /v1/status", varies=["instance", "market"])
        stage.visit("node", "GET /v1/balances/{wallet}", wallet="@renter")
        stage.ask("access revoke 1 --json", by="renter", varies=now)
        stage.visit("node", "GET /passkey")
        stage.watch("node-monitor")
        described = stage.request("node", "GET", "/v1/openapi.json")[1]
    stage.ask("lease end 1 --json", by="renter")
    for path, methods in described["paths"].items():
        stage.answers.name("routes", path, dict.fromkeys(map(str.upper, methods)))
    for name, schema in described["components"]["schemas"].items():
        stage.answers.name("openapi", name, dict.fromkeys(schema.get("properties", ())))


def explorer(stage):
    """It shows the old index's figures as they are. Its verdict waits for the checks that are new."""
    where = {"site": "SIM-1", "machine": "SIM-B", "hour": "2026-09-28T22", "id": 3}
    pages = ("/sites/{site}", "/machines/{machine}", "/records/{machine}/{hour}", "/prices", "/receipts")
    pages += ("/rentals", "/rentals/{id}")
    line = "explorer --index index.db --bundles bundles --listen 127.0.0.1:@explorer"
    with stage.service(line, "explorer"):
        stage.visit("explorer", "GET /api/v1/machines/{machine}", varies=["audit"], **where)
        stage.do(f"audit SIM-1 --index index.db {_AUDIT}")
        for path in ("/sites", "/records/{machine}/{hour}?batch=1", *pages):
            # As the changelog says, a gap now counts the day's supplement.
            stage.visit("explorer", f"GET /api/v1{path}", varies=["gapUsd"], **where)
        for path in ("/", "/check", *pages, "/machines/{machine}/statement.csv"):
            stage.visit("explorer", f"GET {path}", **where)
        stage.visit("explorer", "GET /machines/{machine}/history.csv", varies=[EVERYTHING], **where)
        for file in ("record", "proof", "samples"):
            stage.visit(
                "explorer", f"GET /records/{{machine}}/{{hour}}/{file}.json", varies=["samples"], **where
            )
        stage.visit(
            "explorer", "POST /api/v1/check", Path("bundles/SIM-1/2026-09-28T22/SIM-A.json").read_bytes()
        )
    stage.answers.keep("rows of index.db", None, row_counts("index.db"))


def allocations(stage):
    _go_on_allocating(stage, "allocations/ledger.db", "sqlite")
    with Allocations("allocations/ledger.db") as ledger:
        created = {
            "event": "create",
            "time": "2026-09-28 23:00",
            "resource_id": "vm-9",
            "tenant": "ops",
            "gpu": 1,
        }
        ledger.add([created], reading=Reading(timezone="Europe/Berlin"))
        ledger.run("2026-09-29T22:00Z")
        rows = ledger.rows(Query(period="2026-09-29", tenant="ops"), group_by=["tenant"])
        stage.answers.keep("Allocations.rows", None, list(rows))
    db = "--db allocations/ledger.db --json"
    stage.ask(f"allocations explain --resource vm-3 --hour 2026-09-28T20:00Z {db}")
    stage.ask(f"allocations configure {db}")
    signed = "2026-09-28 --author finance --reason Agreed"
    stage.ask(f"allocations adjust decline {signed} {db}", varies=["made_at"])
    stage.ask(
        f"allocations adjust add {signed} --tenant studio --meter vcpu --quantity 1.5 {db}",
        varies=["made_at"],
    )
    stage.ask(f"allocations token add studio {db}", varies=["token"])
    stage.ask(f"allocations reconcile SIM-1 --period 2026-09-29 --bundles bundles --jobs 1 {db}", exits=(1,))
    stage.ask(f"allocations close 2026-09-29 {db}", varies=["closed_at"])


def _go_on_allocating(stage, database, kind):
    def ask(line, **options):
        return stage.ask(f"allocations {line} --db {database}", **options)

    def export_the_closed_period():
        export = stage.call(f"allocations export --period 2026-09-28 --format ndjson --db {database}")[1]
        stage.answers.keep("the closed period's digest", None, hashlib.sha256(export.encode()).hexdigest())

    ask("periods --json")
    if kind == "sqlite":
        stage.answers.keep("rows of ledger.db", None, row_counts(database))
    export_the_closed_period()
    ask("export --adjustments --period 2026-09-28 --json")
    ask("adjust list --json")
    ask("token list --json")
    ask("import allocations/intervals.csv allocations/next.ndjson --json")
    ask("run --until 2026-09-29T22:00Z --json")
    ask("export --period 2026-09-29 --group-by tenant_name,resource_id")
    ask("adjust accept 2026-09-28 --resource vm-6 --author finance --reason Late --json", varies=["made_at"])
    ask("verify 2026-09-28 --json")
    export_the_closed_period()
    token = Path(f"allocations/{kind}.token").read_text().strip()
    with stage.service(f"allocations serve --listen 127.0.0.1:@exports --db {database}", "exports"):
        stage.visit("exports", "GET /v1/export?format=json&period=2026-09-28&group_by=tenant", token=token)
        stage.visit("exports", "GET /v1/adjustments?format=json&period=2026-09-28", token=token)


def postgres(stage):
    server = stage.enter_context(postgres_server())
    stage.fill_files(postgres=server.port)
    for name in DATABASES:
        server.execute(f"CREATE DATABASE {name}")
        with psycopg.connect(server.url(name)) as connection:
            connection.execute(Path(f"postgres/{name}.sql").read_bytes())
    stage.ask(f"market prices --index {_POSTGRES}/index --json")
    _finish_the_hour(stage, ["meter-p"], ["custodian-3"])
    stage.ask(f"statement machines SIM-3 --index {_POSTGRES}/index {_AUDIT}")
    _go_on_allocating(stage, f"{_POSTGRES}/allocations", "postgresql")


def devices_and_holders(stage):
    """A meter of each kind signs the very sample that the release's did."""
    stage.fill_files(pdu=int(stage.enter_context(snmp_agent("sources/pdus")).rpartition(":")[2]))
    stage.set_time(LAST_HOUR + 25 * MINUTE)
    stage.ask("slurm show --config sources/relay-scontrol.toml --json")
    with stage.service("slurm relay --config sources/relay-rest.toml", "relay"):
        line = "probe holders --config sources/meter-slurm.toml --json"
        wait_for(lambda: stage.call(line)[0] == 0, "the relay to ask Slurm")
        stage.ask(line)
        stage.visit("relay", "GET /v1/holders?node=n1&nonce=1", varies=[EVERYTHING])
        for source in ("slurm", "kubernetes", "bmc"):
            stage.uploads.clear()
            with stage.meter("sources", f"meter-{source}.toml"):
                upload = wait_for(lambda: [each for each in stage.uploads if each["samples"]], "a sample")[0]
            stage.answers.keep(f"the upload of meter-{source}.toml", None, upload)
    stage.ask("probe dcgm http://127.0.0.1:@devices --json")
    stage.ask("probe redfish http://127.0.0.1:@devices --json")
    stage.ask("probe pdu 127.0.0.1:@pdu --outlet 1 --community-file sources/pdu.community --json")


def configuration(stage):
    """Each file is read to the same settings, defaults included."""
    for path in sorted(Path().rglob("*.toml")):
        kind = f"{path.stem.partition('-')[0]}.toml"
        settings = json.dumps(surface.read_settings(kind, path), default=str)
        settings = re.sub(r'"127\.0\.0\.1", (\d+)', r'"127.0.0.1:\1"', settings)
        stage.answers.keep(str(path), None, json.loads(stage.blank(settings)))
        stage.answers.name("configuration in use", kind, tomllib.loads(path.read_text()))
    stage.ask("qemu --config sources/qemu-simulated.toml status", varies=["gpus", "problems"])
    key = open_keystore(Path("keys/made-by-keygen.json"), PASSWORD)
    stage.answers.keep("the address of keys/made-by-keygen.json", None, key.address)

    for role in ("custodian", "agent", "keeper"):
        write_keystore(f"new/{role}.json", role)
    stage.ask("custodian init --config new/custodian.toml --site SIM-1 --json")
    stage.ask("node init --config new/node.toml --site SIM-2 --machine SIM-M --json")
    stage.ask("keygen meter new/meter.key --json", varies=["address"])
    stage.ask("keygen holders new/other.key --json")
    stage.ask("meter init --config new/meter.toml --machine SIM-A --json", varies=["address"])
    line = "contract add studio.txt --account ops --rate 2 --from 2026-10-01 --name ops --json"
    stage.ask(f"{line} --config custodian-1/custodian.toml", varies=["salt", "tenantRef"])
    stage.ask("contract list --config custodian-1/custodian.toml --json", varies=["tenantRef"])


CHAPTERS = {
    chapter.__name__: chapter
    for chapter in (
        *(bundles, services, settlement, old_market, new_market, governance, explorer),
        *(allocations, postgres, devices_and_holders, configuration),
    )
}


def take(release, chapters):
    surface.modules()
    answers, names, failures = {}, defaultdict(lambda: defaultdict(set)), {}
    for name in chapters:
        with tempfile.TemporaryDirectory() as folder, chdir(folder), Stage() as stage:
            try:
                _restore(stage, release / ARCHIVE)
                CHAPTERS[name](stage)
            except Exception:
                failures[name] = traceback.format_exc()
        answers[name] = stage.answers.values
        for kind, owners in stage.answers.names.items():
            for owner, found in owners.items():
                names[kind][owner].update(found)
    listed = {
        kind: {owner: sorted(names[kind][owner]) for owner in sorted(names[kind])} for kind in sorted(names)
    }
    return json.loads(json.dumps({"answers": answers, "surface": listed, "failures": failures}, default=str))


def _restore(stage, archive):
    subprocess.run(["tar", "--no-same-owner", "-xf", archive], check=True)
    stage.fill_files()
    stage.start_chain(END, "--load-state", "chain.json")


def _tokens(stage, person):
    token = json.loads(Path("deployment.json").read_text())["contracts"]["TestDollar"]
    balance_of = f"0x70a08231{address(person)[2:]:0>64}"
    return int(stage.rpc("eth_call", {"to": token, "data": balance_of}), 16)


def _fields(check):
    return {"name": check.name, "status": check.status}


if __name__ == "__main__":
    name, *chosen = sys.argv[1:]
    json.dump(take(Path(__file__).with_name(name), chosen or CHAPTERS), sys.stdout, indent=1)
