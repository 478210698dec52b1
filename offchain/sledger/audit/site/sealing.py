"""The index is believed only as far as it bears the seal of a key that is kept outside it."""

import hmac
from dataclasses import dataclass, field

from sledger.audit.site.results import Audited
from sledger.protocol.signing import Domain


@dataclass(frozen=True)
class Sealer:
    domain: Domain
    key: bytes = field(repr=False)

    def seal(self, *values: object) -> bytes:
        """The values are plain numbers, text and bytes, and tuples and lists of those."""
        return hmac.digest(self.key, ascii((self.domain.separator, values)).encode(), "sha256")

    def of_bundle(self, audited: Audited, depth: str) -> bytes:
        summary, *post = audited.posted
        findings = sorted(tuple(map(str, finding)) for finding in audited.findings)
        entries = sorted(map(tuple, audited.entries))
        return self.seal(*audited.bundle, *summary, *post, str(audited.outcome), depth, entries, findings)
