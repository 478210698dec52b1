// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {LeaseLine, Record} from "../interfaces/Types.sol";
import {MAX_RATE} from "./Limits.sol";

/// @title Checks a list of lease lines against the record that commits to it
library LeaseLines {
    /// @notice Whether `lines` are well formed and give the record's usage, rate and `tenantRef`.
    /// @dev Matching lines prove that a tenant's line is in the record. A single line does not prove that
    /// another tenant's is absent: a record of several leases also matches one line made of its own fields.
    function matchRecord(LeaseLine[] calldata lines, Record calldata record) internal pure returns (bool) {
        uint256 gpuSeconds;
        uint256 rateSeconds;
        bytes32 lastRef;
        for (uint256 i; i < lines.length; ++i) {
            LeaseLine calldata line = lines[i];
            if (line.tenantRef <= lastRef || line.rateUsdcPerGpuHour > MAX_RATE) return false;
            if (line.gpuSeconds == 0 || line.gpuSeconds % 60 != 0) return false;
            lastRef = line.tenantRef;
            gpuSeconds += line.gpuSeconds;
            rateSeconds += uint256(line.gpuSeconds) * line.rateUsdcPerGpuHour;
        }

        bytes32 ref = lines.length > 1 ? keccak256(abi.encode(lines)) : lastRef;
        uint256 meanRateDown = gpuSeconds == 0 ? 0 : rateSeconds / gpuSeconds;
        return record.tenantRef == ref && record.gpuSeconds == gpuSeconds
            && record.rateUsdcPerGpuHour == meanRateDown;
    }
}
