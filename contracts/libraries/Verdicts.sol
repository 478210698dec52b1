// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IRentals} from "../interfaces/IRentals.sol";

/// @title The verdicts of a rental's epochs, in two bits each
library Verdicts {
    // `Settled`, `Missed` and `Closed` are stored as 1, 2 and 3.
    uint256 private constant SKIPPED = 2;

    function get(uint256[512] storage words, uint256 number) internal view returns (IRentals.Epoch) {
        unchecked {
            uint256 code = words[number / 128] >> (number % 128 * 2) & 3;
            return IRentals.Epoch(code == 0 ? 0 : code + SKIPPED);
        }
    }

    /// @notice The epoch must be pending.
    function set(uint256[512] storage words, uint256 number, IRentals.Epoch verdict) internal {
        unchecked {
            words[number / 128] |= (uint256(verdict) - SKIPPED) << (number % 128 * 2);
        }
    }
}
