// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {MessageHashUtils} from "@openzeppelin/contracts/utils/cryptography/MessageHashUtils.sol";

import {IBillingRule} from "../interfaces/IBillingRule.sol";

// How long after an hour's end the market takes a tally of it.
uint256 constant TALLY_WINDOW = 7 days;

/// @title A tally's digest, and whether a meter signed it
library Tallies {
    bytes32 internal constant TYPEHASH =
        keccak256("Tally(bytes32 machineId,bytes32 holder,uint64 firstHour,uint16[] gpuMinutes)");

    /// @notice The Ledger's domain, in which a meter signs everything.
    function domain(address ledger) internal view returns (bytes32) {
        return keccak256(
            abi.encode(
                keccak256(
                    "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
                ),
                keccak256("Sledger"),
                keccak256("1"),
                block.chainid,
                ledger
            )
        );
    }

    function digest(IBillingRule.Tally calldata tally, bytes32 separator, bytes32 machineId, bytes32 holder)
        internal
        pure
        returns (bytes32)
    {
        bytes32 gpuMinutes = keccak256(abi.encodePacked(tally.gpuMinutes));
        return MessageHashUtils.toTypedDataHash(
            separator, keccak256(abi.encode(TYPEHASH, machineId, holder, tally.firstHour, gpuMinutes))
        );
    }

    /// @notice The only place that knows what kind of key a meter has. `meter` is never zero.
    function isSignedBy(bytes32 hash, bytes calldata signature, address meter) internal pure returns (bool) {
        (address signer,,) = ECDSA.tryRecoverCalldata(hash, signature);
        return signer == meter;
    }
}
