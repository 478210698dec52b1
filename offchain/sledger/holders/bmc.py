"""Who holds which GPU, by a Redfish property that the site's provisioning sets on the BMC."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from pydantic import AfterValidator

from sledger.devices.bmc import BmcReader
from sledger.devices.redfish import Property, ResourcePath, dig
from sledger.errors import UnreachableError
from sledger.holders import AccountSource, Host
from sledger.system.config import ONE_OR_MORE, Text


def _under_oem(keys: tuple[str, ...]) -> tuple[str, ...]:
    if "Oem" not in keys[:-1]:
        raise ValueError('write the path of a property under Oem, like "Oem/Acme/Tenant"')
    return keys


class BmcSource(AccountSource):
    """The property of `resource` names the holder of every GPU. Or else each GPU's own resource does."""

    property: Annotated[Property, AfterValidator(_under_oem)]
    resource: ResourcePath | None = None
    #: Values of the property, besides `""`, that mean that nobody holds the GPU.
    free: Annotated[tuple[Text, ...], ONE_OR_MORE] = ()

    def accounts(self, host: Host) -> Callable[[float], Mapping[str, str]]:
        bmc = host.bmc
        assert bmc, "The meter's file is refused without a [bmc] table."
        return lambda _: self._read(bmc, host.uuids)

    def _read(self, bmc: BmcReader, uuids: Sequence[str]) -> dict[str, str]:
        if self.resource:
            return dict.fromkeys(uuids, self._account(bmc, self.resource))
        paths = {uuid: path for path, uuid in bmc.layout().gpus.items()}
        if unmatched := [uuid for uuid in uuids if uuid not in paths]:
            raise UnreachableError(
                f"{bmc.session.name} has no GPU with the UUID {unmatched[0]}. Give its resource in "
                "[bmc.gpus], or set holders.resource if one tenant holds the whole machine."
            )
        return {uuid: self._account(bmc, paths[uuid]) for uuid in uuids}

    def _account(self, bmc: BmcReader, path: str) -> str:
        account = dig(bmc.session.get(path), *self.property)
        # In Redfish, null means that the value could not be read.
        if not isinstance(account, str):
            raise UnreachableError(
                f"{bmc.session.name}: {path!r} has no text at {'/'.join(self.property)}. "
                'Check holders.property. That property must hold the account, or "" if there is none.'
            )
        return "" if account.strip() in self.free else account.strip()
