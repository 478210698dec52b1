// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {ILeases} from "../interfaces/ILeases.sol";

/// @title A lease quote's struct hash
library Quotes {
    bytes32 internal constant TYPEHASH = keccak256(
        "Quote(address renter,bytes32 machineId,uint64 gpus,string image,uint64 rate,uint32 duration,"
        "uint64 maxCost,uint40 issuedAt,bytes32 salt)"
    );

    /// @dev `image` is already the hash that EIP-712 takes of a string.
    function structHash(ILeases.Quote calldata quote) internal pure returns (bytes32) {
        return keccak256(abi.encode(TYPEHASH, quote));
    }
}
