"""The keys that the configuration lists. One that is added is taken up with no restart."""

from collections.abc import Callable, Iterable

from sledger.chain.keystore import open_keystore
from sledger.chain.signers import LocalSigner, RemoteSigner, Signer
from sledger.custodian.config import KeySource
from sledger.system.secrets import read_password, read_token


class Keyring:
    def __init__(self, read_sources: Callable[[], Iterable[KeySource]]) -> None:
        self._read_sources = read_sources
        self._opened: dict[KeySource, Signer] = {}
        self._open_new()

    @property
    def signers(self) -> list[Signer]:
        return list(self._opened.values())

    def find(self, address: str) -> Signer | None:
        if all(signer.address != address for signer in self.signers):
            self._open_new()
        return next((signer for signer in self.signers if signer.address == address), None)

    def _open_new(self) -> None:
        for source in self._read_sources():
            if source not in self._opened:
                self._opened[source] = _open(source)


def _open(source: KeySource) -> Signer:
    if source.keystore and source.password_file:
        return LocalSigner(open_keystore(source.keystore, read_password(source.password_file)))
    return RemoteSigner(
        str(source.signer), str(source.address), read_token(source.token_file) if source.token_file else None
    )
