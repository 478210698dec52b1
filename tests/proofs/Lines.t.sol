// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {LeaseLine, Record} from "../../contracts/interfaces/Types.sol";
import {LeaseLines} from "../../contracts/libraries/LeaseLines.sol";
import {Proof} from "./Proof.sol";

contract LinesSubject {
    function matchRecord(LeaseLine[] calldata lines, Record calldata record) external pure returns (bool) {
        return LeaseLines.matchRecord(lines, record);
    }
}

/// @custom:halmos --array-lengths lines={0,1,2,3} --default-bytes-lengths 32 --loop 4
contract LineProofs is Proof {
    address private immutable SUBJECT = address(new LinesSubject());

    function check_L1_matchIsTheRules(LeaseLine[] memory lines, Record memory record) external view proof {
        bytes memory result = _call(SUBJECT, abi.encodeCall(LinesSubject.matchRecord, (lines, record)));
        assert(abi.decode(result, (bool)) == _matches(lines, record));
    }

    function _matches(LeaseLine[] memory lines, Record memory record) private pure returns (bool) {
        uint256 rate = record.rateUsdcPerGpuHour;
        uint256 total;
        uint256 weighted;
        // No sum has more than 98 bits.
        unchecked {
            for (uint256 i; i < lines.length; ++i) {
                LeaseLine memory line = lines[i];
                if (line.tenantRef <= (i == 0 ? bytes32(0) : lines[i - 1].tenantRef)) return false;
                if (line.rateUsdcPerGpuHour > 10_000_000_000) return false;
                if (line.gpuSeconds == 0 || line.gpuSeconds % 60 != 0) return false;
                total += line.gpuSeconds;
                weighted += uint256(line.gpuSeconds) * line.rateUsdcPerGpuHour;
            }
            if (record.gpuSeconds != total) return false;
            if (lines.length == 0) return record.tenantRef == 0 && rate == 0;
            if (lines.length == 1) {
                return record.tenantRef == lines[0].tenantRef && rate == lines[0].rateUsdcPerGpuHour;
            }
            if (record.tenantRef != keccak256(abi.encode(lines))) return false;
            return rate * total <= weighted && weighted < rate * total + total;
        }
    }
}
