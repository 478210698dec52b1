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
        bytes32 gpuMinutes = keccak256(abi.encodePacked(counts(tally)));
        return MessageHashUtils.toTypedDataHash(
            separator, keccak256(abi.encode(TYPEHASH, machineId, holder, tally.firstHour, gpuMinutes))
        );
    }

    /// @notice The GPU-minutes as whole words, which is how they are sent and signed. Reading them so is far cheaper.
    function counts(IBillingRule.Tally calldata tally) internal pure returns (uint256[] calldata words) {
        uint16[] calldata gpuMinutes = tally.gpuMinutes;
        // solhint-disable-next-line no-inline-assembly
        assembly ("memory-safe") {
            words.offset := gpuMinutes.offset
            words.length := gpuMinutes.length
        }
    }

    /// @notice How many of the first counts are `enough`. Checking each index would cost more gas.
    function inARow(uint256[] calldata words, uint256 enough) internal pure returns (uint256 count) {
        // solhint-disable-next-line no-inline-assembly
        assembly ("memory-safe") {
            for {} lt(count, words.length) { count := add(count, 1) } {
                if lt(calldataload(add(words.offset, mul(count, 32))), enough) { break }
            }
        }
    }

    /// @notice The only place that knows what kind of key a meter has. `meter` is never zero.
    function isSignedBy(bytes32 hash, bytes calldata signature, address meter) internal pure returns (bool) {
        (address signer,,) = ECDSA.tryRecoverCalldata(hash, signature);
        return signer == meter;
    }
}
