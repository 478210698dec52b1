from pathlib import Path

from sledger.demo.site import new_key
from sledger.governance.machines import enrolment_call
from sledger.governance.machines_file import Enrolment

METER = "0x3C44CdDdB6a900fa2b585dd299e03d12FA4293BC"


def enrol(business, site, name, serials, owners=",", code=0, meter=METER):
    Path("machines.csv").write_text(
        f"machine_id,gpus,model,meter_key,serials,owners,shares\n{name},8,L40S,{meter},{serials},{owners}\n"
    )
    return business.run(f"machine enrol {site} machines.csv", "governance", code)


def serials(business, site="SIM-1"):
    return {
        row["machineId"]: row["serials"]
        for row in business.json(f"statement machines {site} --bundles bundles")["machines"]
    }


def test_enrol__owners_in_the_file__are_listed_at_once_and_only_once(business):
    business.open()
    business.site.advance_to(business.site.now + 3 * 86_400)
    owners = f"{business.keys['A'].address} {business.keys['C'].address},62.5 37.5"

    enrol(business, "SIM-1", "NEW", "SN-1", owners)

    listed = [
        row["sharePercent"]
        for row in business.json("owner list SIM-1")["owners"]
        if row["machineId"] == "NEW"
    ]
    assert listed == ["62.5", "37.5"]
    assert "Nothing to do" in enrol(business, "SIM-1", "NEW", "SN-1", owners).out


def test_replace_gpu__is_logged_with_its_serial_and_the_machine_stays_in_service(business):
    enrol(business, "SIM-1", "NEW", "SN-1 GPU-1")
    assert "replace-gpu" in enrol(business, "SIM-1", "NEW", "SN-1 GPU-2", code=2).err
    assert "NEW has SN-1 GPU-1" in business.run("machine replace-gpu NEW --old X --new Y", "operator", 2).err
    assert (
        "also that of SIM-0002"
        in business.run("machine replace-gpu NEW --old GPU-1 --new SIMULATED-2", "operator", 2).err
    )

    business.run("machine replace-gpu NEW --old GPU-1 --new GPU-2", "operator")

    business.meter(0)
    assert (serials(business)["NEW"], business.contracts.registry.machine("NEW").status) == (
        ["SN-1", "GPU-2"],
        "in-service",
    )
    assert "Nothing to do" in enrol(business, "SIM-1", "NEW", "SN-1 GPU-2").out
    assert enrol(business, "SIM-1", "REUSED", "GPU-1", meter=new_key().address).code == 0


def test_enrol__serial_in_service_at_another_site__is_refused_and_flagged_if_it_is_forced(business):
    business.site.add_site("SIM-2", business.site.funded_key())
    business.meter(0)

    assert "also that of SIM-0001 at SIM-1" in enrol(business, "SIM-2", "TWIN", "simulated-1", code=2).err

    assert business.audit() == []
    forced = enrolment_call(
        business.contracts.registry, "SIM-2", [Enrolment("TWIN", 8, 0, METER, "L40S", ("SIMULATED-1",))]
    )
    business.site.chain.send(forced.call, business.site.governance)
    assert business.audit() == [("flag", "serial")]


def test_move__to_a_new_slot__carries_serials_owners_and_unpaid_power(business):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1)

    business.run("machine move SIM-0002 SIM-0009", "governance")

    business.meter(2, until=27)
    registry = business.contracts.registry
    assert registry.machine("SIM-0009").first_hour == registry.machine("SIM-0002").last_hour + 3600
    assert (serials(business)["SIM-0009"], business.audit()) == (["SIMULATED-2"], [])
    business.invoice()
    # A tenant reserves the moved machine for the second day, for $48, under its former id.
    Path("c.pdf").write_text("A simulated agreement")
    terms = "--rate 2 --from 2026-09-29 --minimum-gpus 1 --machine SIM-0002 --party C --refund-to @C"
    business.run(f"contract add c.pdf --account c {terms}")
    business.invoice("--day 2026-09-29")
    business.pay(2, by="C")
    business.wait_out_the_hold()
    assert (business.withdraw("B"), business.withdraw("power")) == (16_848_000, 1_200_000)
    payouts = business.json("books payouts SIM-1")["payouts"]
    power = {row["machineId"]: row["amountUsd"] for row in payouts if row["as"] == "power"}
    assert power == {"SIM-0002": "1.20"}


def test_move__to_a_site_with_another_owner__keeps_the_former_sites_owner(business):
    business.site.add_site("SIM-2", business.site.funded_key())
    for site, owner in (("SIM-1", "A"), ("SIM-2", "B")):
        terms = f"--owner @{owner} --power-payee @power --tariff 0.1 --max-wh 5000 --fee-payee @fee --fee 10"
        business.run(f"settlement set-terms {site} {terms}", "governance")

    business.run("machine move SIM-0001 THERE --site SIM-2", "governance")

    assert [row["owner"] for row in business.json("owner list SIM-2")["owners"]] == [
        business.keys["A"].address
    ]
