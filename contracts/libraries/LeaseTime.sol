// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

/// @title How much of a lease's time a record confirms
library LeaseTime {
    /// @notice The part of `[start, end)` that lies in an hour. `from` equals `to` if there is none.
    function partIn(uint256 start, uint256 end, uint256 hourStart)
        internal
        pure
        returns (uint256 from, uint256 to)
    {
        from = Math.max(start, hourStart);
        to = Math.max(from, Math.min(end, hourStart + 1 hours));
    }

    /// @notice The seconds of `[from, to)`, less 60 for each sample in it that the lease's line lacks.
    /// @param from The start of the lease's part of an hour.
    /// @param to Its end.
    /// @param gpuSeconds The lease's line, or zero if it has none.
    /// @param gpuCount The lease's GPUs.
    function confirmed(uint256 from, uint256 to, uint256 gpuSeconds, uint256 gpuCount)
        internal
        pure
        returns (uint256)
    {
        if (gpuSeconds == 0) return 0;
        uint256 instants = Math.ceilDiv(to, 60) - Math.ceilDiv(from, 60);
        uint256 unseen = Math.saturatingSub(instants, gpuSeconds / (60 * gpuCount));
        return Math.saturatingSub(to - from, 60 * unseen);
    }
}
