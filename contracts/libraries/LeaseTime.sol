// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

/// @title How much of a lease's time a tally confirms
library LeaseTime {
    /// @notice The part of `[start, end)` that lies in an hour. `from` equals `to` if there is none.
    function partIn(uint256 start, uint256 end, uint256 hourStart)
        internal
        pure
        returns (uint256 from, uint256 to)
    {
        from = start > hourStart ? start : hourStart;
        to = hourStart + 1 hours;
        if (end < to) to = end;
        if (to < from) to = from;
    }

    /// @notice How many tops of a minute, at which a meter samples, lie in `[from, to)`.
    function instants(uint256 from, uint256 to) internal pure returns (uint256) {
        // Times have 40 bits, and `to` is not before `from`.
        unchecked {
            return (to + 59) / 60 - (from + 59) / 60;
        }
    }

    /// @notice The seconds of `[from, to)`, less 60 for each sample in it that the tally lacks.
    /// @param from The start of the booking's part of an hour.
    /// @param to Its end.
    /// @param gpuMinutes The tally's count for that hour.
    /// @param gpuCount The booking's GPUs.
    function confirmed(uint256 from, uint256 to, uint256 gpuMinutes, uint256 gpuCount)
        internal
        pure
        returns (uint256)
    {
        if (gpuMinutes == 0) return 0;
        uint256 unseen = Math.saturatingSub(instants(from, to), gpuMinutes / gpuCount);
        return Math.saturatingSub(to - from, 60 * unseen);
    }
}
