"""Where a contract will be."""

import rlp

from sledger.protocol.fields import keccak, to_address


def created_address(deployer: str, nonce: int) -> str:
    return to_address(keccak(rlp.encode([bytes.fromhex(deployer[2:]), nonce]))[12:])
