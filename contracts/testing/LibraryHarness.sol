// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {LeaseLine, Record} from "../interfaces/Types.sol";
import {Ids} from "../libraries/Ids.sol";
import {LeaseLines} from "../libraries/LeaseLines.sol";
import {MerkleTree} from "../libraries/MerkleTree.sol";

/// @title Lets the tests call internal library functions. Never deployed otherwise.
contract LibraryHarness {
    function includes(bytes32 root, uint256 size, uint256 index, bytes32 leaf, bytes32[] calldata proof)
        external
        view
        returns (bool)
    {
        return MerkleTree.includes(root, size, index, leaf, proof);
    }

    function matchRecord(LeaseLine[] calldata lines, Record calldata record) external pure returns (bool) {
        return LeaseLines.matchRecord(lines, record);
    }

    function isValidId(bytes32 id) external pure returns (bool) {
        return Ids.isValid(id);
    }
}
