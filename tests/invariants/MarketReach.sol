// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketWorld} from "./MarketWorld.sol";
import {VM} from "./Vm.sol";

/// @dev Fails a suite that no longer gets deep. Only the environment outlives a run, so it keeps the sums.
abstract contract MarketReach is MarketWorld {
    event log_named_uint(string key, uint256 val);

    function _countReach() internal {
        // Forge plays the last run again for its logs, and it must not count twice.
        bool fresh = _swap("last run", _roll(type(uint256).max));
        uint256 calls = _sum("calls", fresh);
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
            require(_sum(state, fresh) != 0 || calls < dueBy, string.concat("never reached: ", _text(state)));
        }
    }

    function _sum(bytes32 state, bool fresh) private returns (uint256 total) {
        total = CHEATS.envOr(_variable(state), 0) + (fresh ? reached[state] : 0);
        _swap(state, total);
        emit log_named_uint(_text(state), total);
    }

    function _swap(bytes32 name, uint256 value) private returns (bool changed) {
        changed = CHEATS.envOr(_variable(name), 0) != value;
        CHEATS.setEnv(_variable(name), VM.toString(value));
    }

    function _variable(bytes32 name) private pure returns (string memory) {
        return string.concat("SLEDGER_REACHED ", _text(name));
    }

    function _text(bytes32 word) private pure returns (string memory) {
        bytes memory text = abi.encode(word);
        uint256 length;
        while (word << 8 * length != 0) ++length;
        assembly ("memory-safe") {
            mstore(text, length)
        }
        return string(text);
    }
}
