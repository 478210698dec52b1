"""A simulated site that is bonded and on offer, and a renter with money in the vault."""

from contextlib import contextmanager

from sledger.bundles.sources import Folder
from sledger.demo.market import running
from sledger.demo.site import SITE
from sledger.demo.workload import MODEL, machine_id
from sledger.market import Policy, Provider, Renter
from sledger.market.keeper import Keeper
from tests.support.sites import copied_site, write_keystore

RATE = 799_200
FUNDS = 100 * 10**6
FIRST, SECOND = machine_id(0), machine_id(1)


class Shop:
    def __init__(self, site, metering, folder):
        self.site, self.metering, self.folder = site, metering, folder
        self.contracts, self.market, self.node = site.contracts, site.contracts.market, site.contracts.node
        self.keys = {"provider": site.operator, "governance": site.governance}
        self.keys |= {role: site.funded_key() for role in ("renter", "stranger")}
        self.provider, self.renter = (
            Provider(site.contracts, site.operator),
            Renter(site.contracts, self.keys["renter"]),
        )
        self.token = site.contracts.settlement.token()
        for party in (self.provider, self.renter):
            site.chain.send(self.token.functions.mint(party.address, FUNDS), site.governance)
            party.deposit(FUNDS, permit=True)
        self.provider.add_bond(SITE, FUNDS)
        self.provider.set_offer(SITE, MODEL, Policy(16, RATE, RATE))
        self.keeper = Keeper(site.contracts, self.keys["stranger"], SITE, Folder(site.bundles))

    def signing(self, role):
        keystore = write_keystore(self.folder / f"{role}.json", self.keys[role])
        return [*self.site.options, "--keystore", keystore, "--password-file", self.folder / "password.txt"]

    def lease(self, seconds, machine=FIRST, gpus=1, ready=True):
        quote = self.provider.quote_lease(self.renter.address, machine, gpus, "image", seconds)
        number = self.renter.open_lease(quote)
        if ready:
            self.provider.report_ready(number)
        return number

    def meter(self, hour, until_minute, post=True):
        """The rest of the hour is not metered, which spares the time. The hour is then posted."""
        self.metering.run_until(hour, until_minute)
        self.site.advance_to(self.site.hour_start(hour + 1) + 120)
        for sampler, _ in self.metering.meters:
            sampler.end_hours(self.site.now)
        if post:
            self.metering.post()

    def govern(self, name, *arguments):
        self.site.chain.send(self.contracts.registry.functions[name](*arguments), self.site.governance)

    def keep(self, **options):
        steps = list(self.keeper.round(**options))
        assert [step.error for step in steps if step.error] == []
        return [step.description for step in steps]


@contextmanager
def open_shop(folder):
    """It starts in the first minute of 2026-09-27T12."""
    with copied_site(folder, machines=2, hours=100, market=True) as site, running(site) as metering:
        shop = Shop(site, metering, folder)
        metering.run_until(0, 0)
        yield shop
