// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {MerkleTree} from "./MerkleTree.sol";

// How long governance has to cancel an invoice, a note or a period's power. Nothing is collected meanwhile.
uint256 constant HOLD = 7 days;

// How long before it redirects a payee's money governance must say so.
uint256 constant NOTICE = 30 days;

// A whole machine, in the parts that its owners hold.
uint256 constant WHOLE = 1_000_000;

/// @notice One machine's amount in a committed tree, whose entries are `keccak256(machineId ‖ amount)`.
/// @param amount In the stablecoin's base units.
/// @param index Its zero-based position among the machines, which are sorted by id.
/// @param proof The sibling hashes from the leaf up.
struct Leaf {
    uint64 amount;
    uint32 index;
    bytes32[] proof;
}

/// @title What the Settlement and its two parts share
library Billing {
    /// @notice Whether the tree of `count` machines with this root gives the machine that amount.
    function proves(Leaf calldata leaf, bytes32 machineId, bytes32 root, uint256 count)
        internal
        view
        returns (bool)
    {
        bytes32 entry = keccak256(abi.encode(machineId, leaf.amount));
        return MerkleTree.includes(root, count, leaf.index, MerkleTree.leafHash(entry), leaf.proof);
    }

    /// @notice The start of the UTC day that holds `time`.
    function dayDown(uint256 time) internal pure returns (uint40) {
        return uint40(time - time % 1 days);
    }

    /// @notice The first midnight at or after `time`.
    function dayUp(uint256 time) internal pure returns (uint40) {
        return dayDown(time + 1 days - 1);
    }
}
