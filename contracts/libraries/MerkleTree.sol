// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title Inclusion proofs for the SHA-256 tree of RFC 9162
library MerkleTree {
    /// @notice The leaf for an entry. Its prefix keeps an inner node from passing as a leaf.
    function leafHash(bytes32 entry) internal pure returns (bytes32) {
        return sha256(abi.encodePacked(bytes1(0x00), entry));
    }

    /// @notice Whether `proof` leads from `leaf`, at `index` in a tree of `size` leaves, to `root`.
    /// @dev The index and the size fix the proof's length, so a long proof costs no more than a right one.
    function includes(bytes32 root, uint256 size, uint256 index, bytes32 leaf, bytes32[] calldata proof)
        internal
        pure
        returns (bool)
    {
        if (index >= size) return false;
        bytes32 node = leaf;
        uint256 used;
        for (uint256 last = size - 1; last != 0; last >>= 1) {
            bool isRightChild = index & 1 == 1;
            // A left child at the end of its level has no sibling, and moves up as it is.
            if (isRightChild || index != last) {
                if (used == proof.length) return false;
                bytes32 sibling = proof[used++];
                node = isRightChild ? _nodeHash(sibling, node) : _nodeHash(node, sibling);
            }
            index >>= 1;
        }
        return used == proof.length && node == root;
    }

    function _nodeHash(bytes32 left, bytes32 right) private pure returns (bytes32) {
        return sha256(abi.encodePacked(bytes1(0x01), left, right));
    }
}
