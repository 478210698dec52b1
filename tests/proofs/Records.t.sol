// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {Record, Verdict} from "../../contracts/interfaces/Types.sol";
import {MAX_GPUS, MAX_MACHINES} from "../../contracts/libraries/Limits.sol";
import {Records} from "../../contracts/libraries/Records.sol";
import {Proof, VM} from "./Proof.sol";

contract RecordsSubject {
    function checkRules(Record calldata record, uint8 gpus) external pure returns (Verdict) {
        return Records.checkRules(record, gpus);
    }
}

/// @custom:halmos --default-bytes-lengths 32
contract RecordProofs is Proof {
    address private immutable SUBJECT = address(new RecordsSubject());

    function check_R1_verdictIsTheFirstBrokenRule(Record memory record, uint8 gpus) external view proof {
        assert(_verdict(record, gpus) == _firstBroken(record, gpus));
    }

    function check_R2_validRecordsFitTheSummary(Record memory record, uint8 gpus) external view proof {
        VM.assume(gpus <= MAX_GPUS);
        VM.assume(_verdict(record, gpus) == Verdict.Valid);
        // The widths are read from the struct itself, so that narrowing a field breaks the proof.
        ILedger.Summary memory empty;
        assert(MAX_MACHINES <= ~empty.recordCount);
        assert(MAX_MACHINES * record.gpuSeconds <= ~empty.gpuSeconds);
        assert(MAX_MACHINES * record.energyWh <= ~empty.energyWh);
        assert(MAX_MACHINES * record.grossUsdc <= ~empty.grossUsdc);
    }

    function _verdict(Record memory record, uint8 gpus) private view returns (Verdict) {
        return
            abi.decode(_call(SUBJECT, abi.encodeCall(RecordsSubject.checkRules, (record, gpus))), (Verdict));
    }

    /// @dev The rules, with their own constants and with no division that rounds.
    function _firstBroken(Record memory record, uint256 gpus) private pure returns (Verdict) {
        uint256 samples = record.samples;
        uint256 gpuSeconds = record.gpuSeconds;
        uint256 rate = record.rateUsdcPerGpuHour;
        uint256 gross = record.grossUsdc;
        // No product has more than 96 bits.
        unchecked {
            if (record.version != 1) return Verdict.WrongVersion;
            if (!_isMultiple(record.hourStart, 3600)) return Verdict.PartialHour;
            if (samples >= 61) return Verdict.TooManySamples;
            if (!_isMultiple(gpuSeconds, 60)) return Verdict.PartialMinute;
            if (rate > 10_000_000_000) return Verdict.RateAboveLimit;
            if (60 * uint256(record.energyWh) > 100_000 * samples) return Verdict.EnergyAboveLimit;
            if (3600 * gross > gpuSeconds * rate) return Verdict.WrongGross;
            if (3600 * (gross + 1) <= gpuSeconds * rate) return Verdict.WrongGross;
            if (gpus == 0) return Verdict.MachineNotListed;
            if (gpuSeconds / 60 > samples * gpus) return Verdict.AboveCeiling;
        }
        return Verdict.Valid;
    }

    function _isMultiple(uint256 value, uint256 unit) private pure returns (bool) {
        unchecked {
            return value / unit * unit == value;
        }
    }
}
