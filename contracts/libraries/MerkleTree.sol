// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title Inclusion proofs for the SHA-256 tree of RFC 9162
library MerkleTree {
    /// @notice The leaf for an entry. Its prefix keeps an inner node from passing as a leaf.
    function leafHash(bytes32 entry) internal view returns (bytes32) {
        return _hash(0x00, entry, 0, 33);
    }

    /// @notice Whether `proof` leads from `leaf`, at `index` in a tree of `size` leaves, to `root`.
    /// @dev The index and the size fix the proof's length, so a long proof costs no more than a right one.
    function includes(bytes32 root, uint256 size, uint256 index, bytes32 leaf, bytes32[] calldata proof)
        internal
        view
        returns (bool)
    {
        if (index >= size) return false;
        bytes32 node = leaf;
        uint256 used;
        // Neither can wrap: `size` is above `index`, and `used` stops at the proof's length.
        unchecked {
            for (uint256 last = size - 1; last != 0; (index, last) = (index >> 1, last >> 1)) {
                // A left child at the end of its level has no sibling, and moves up as it is.
                if ((index ^ 1) > last) continue;
                if (used >= proof.length) return false;
                (bytes32 left, bytes32 right) = (proof[used++], node);
                if (index & 1 == 0) (left, right) = (right, left);
                node = _hash(0x01, left, right, 65);
            }
        }
        return used == proof.length && node == root;
    }

    /// @dev The SHA-256 of the first `length` bytes of the three. `abi.encodePacked` would allocate and copy
    /// at every level, for a tenth of `verifyRecord`'s gas.
    function _hash(uint8 prefix, bytes32 left, bytes32 right, uint256 length)
        private
        view
        returns (bytes32 hash)
    {
        // solhint-disable-next-line no-inline-assembly
        assembly ("memory-safe") {
            let input := mload(0x40)
            mstore8(input, prefix)
            mstore(add(input, 1), left)
            mstore(add(input, 33), right)
            if iszero(staticcall(gas(), 0x02, input, length, 0, 32)) { revert(0, 0) }
            hash := mload(0)
        }
    }
}
