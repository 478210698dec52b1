"""An SNMP agent's settings. They are apart from the client, which is large and not every meter loads."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from sledger.system.config import RelativePath, Section, one_of
from sledger.system.typed import parse_host_port

_PORT = 161

# The values name pysnmp's constants.
AUTH_PROTOCOLS = {
    "md5": "USM_AUTH_HMAC96_MD5",
    "sha": "USM_AUTH_HMAC96_SHA",
    "sha224": "USM_AUTH_HMAC128_SHA224",
    "sha256": "USM_AUTH_HMAC192_SHA256",
    "sha384": "USM_AUTH_HMAC256_SHA384",
    "sha512": "USM_AUTH_HMAC384_SHA512",
}
PRIVACY_PROTOCOLS = {
    "des": "USM_PRIV_CBC56_DES",
    "3des": "USM_PRIV_CBC168_3DES",
    "aes": "USM_PRIV_CFB128_AES",
    "aes192": "USM_PRIV_CFB192_AES",
    "aes256": "USM_PRIV_CFB256_AES",
    "aes192-blumenthal": "USM_PRIV_CFB192_AES_BLUMENTHAL",
    "aes256-blumenthal": "USM_PRIV_CFB256_AES_BLUMENTHAL",
}
_NEEDS = {
    "context": "user",
    "auth_password_file": "user",
    "auth_protocol": "auth_password_file",
    "privacy_password_file": "auth_password_file",
    "privacy_protocol": "privacy_password_file",
}


def _address(text: str) -> str:
    parse_host_port(text, _PORT)
    return text.strip()


class Agent(Section):
    """Where a device answers SNMP, and how to log in. With a `user` it is v3, otherwise v2c."""

    address: Annotated[str, AfterValidator(_address)]
    community_file: RelativePath | None = None
    #: The SNMPv3 user, in place of a community.
    user: Annotated[str, Field(min_length=1, max_length=32)] | None = None
    #: How the SNMPv3 user is authenticated. The default is `"sha"`.
    auth_protocol: Annotated[str, one_of(*AUTH_PROTOCOLS)] | None = None
    #: A file that holds the SNMPv3 authentication password.
    auth_password_file: RelativePath | None = None
    #: How SNMPv3 messages are encrypted. The default is `"aes"`.
    privacy_protocol: Annotated[str, one_of(*PRIVACY_PROTOCOLS)] | None = None
    #: A file that holds the SNMPv3 privacy password. Without it, messages are not encrypted.
    privacy_password_file: RelativePath | None = None
    #: The SNMPv3 context, if the PDU needs one.
    context: Annotated[str, Field(max_length=32)] | None = None

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.user and self.community_file:
            raise ValueError("`community_file` is for SNMP v2c and `user` for v3; keep one")
        for key, needed in _NEEDS.items():
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"`{key}` has no effect without `{needed}`; add that, or remove it")
        return self

    @property
    def host_port(self) -> tuple[str, int]:
        return parse_host_port(self.address, _PORT)
