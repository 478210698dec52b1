// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title A set of one machine's GPUs: bit n is the GPU at position n
library Gpus {
    function count(uint256 gpus) internal pure returns (uint256 total) {
        unchecked {
            for (; gpus != 0; gpus &= gpus - 1) {
                ++total;
            }
        }
    }

    function has(uint256 gpus, uint256 position) internal pure returns (bool) {
        return (gpus >> position) & 1 == 1;
    }
}
