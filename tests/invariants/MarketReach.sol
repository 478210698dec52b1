// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketWorld} from "./MarketWorld.sol";

/// @dev Fails a suite that no longer gets deep.
abstract contract MarketReach is MarketWorld {
    function _countReach() internal {
        _addUpRun();
        bytes32[36] memory common = [
            bytes32("bookings"),
            "quotes of an agent",
            "bookings refused for a key",
            "leases never ready",
            "leases extended",
            "rentals extended",
            "lease hours paid",
            "rental hours paid",
            "part hours of rentals paid",
            "rental hours under the SLA",
            "rental hours timed out",
            "penalties",
            "cancels",
            "discounts repaid",
            "rentals ended by the provider",
            "hours proved twice",
            "hours proved out of order",
            "hours proved too late",
            "forged tallies",
            "tallies of a later meter key",
            "payments past a blocked token",
            "endings by a new meter key",
            "endings by retirement",
            "endings by eviction",
            "evictions by a successor",
            "returns of an evicted provider",
            "honest hours challenged",
            "faults of governance's key",
            "faults of a disowned key",
            "second faults in a day",
            "slashes",
            "slashes of a leaving bond",
            "bookings shed",
            "rates up",
            "rates down",
            "exits"
        ];
        bytes32[8] memory rare = [
            bytes32("cancels without notice"),
            "discounts forgiven",
            "part hours missed",
            "excused restarts challenged",
            "slashes of a void hour",
            "slashes of an evicted bond",
            "payments after shedding",
            "sheddings left unfinished"
        ];
        for (uint256 i; i < common.length + rare.length; ++i) {
            (bytes32 state, uint256 dueBy) =
                i < common.length ? (common[i], 9000) : (rare[i - common.length], 200_000);
            _requireReached(state, dueBy);
        }
    }
}
