// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Record, Verdict} from "../interfaces/Types.sol";
import {MAX_RATE, MAX_WATTS} from "./Limits.sol";

/// @title A record's struct hash, and the rules that it must obey
library Records {
    bytes32 internal constant TYPEHASH = keccak256(
        "Record(uint8 version,string machineId,string site,uint64 hourStart,uint8 samples,uint32 gpuSeconds,"
        "uint32 energyWh,uint64 rateUsdcPerGpuHour,uint64 grossUsdc,bytes32 tenantRef,bytes32 prevHash)"
    );
    bytes32 internal constant SUPPLEMENT_TYPEHASH = keccak256(
        "Supplement(uint8 version,string machineId,string site,uint64 hourStart,uint8 samples,uint32 gpuSeconds,"
        "uint32 energyWh,uint64 rateUsdcPerGpuHour,uint64 grossUsdc,bytes32 tenantRef,bytes32 prevHash)"
    );

    /// @notice The EIP-712 struct hash under one of those two types, without the domain.
    function structHash(Record calldata record, bytes32 typeHash) internal pure returns (bytes32) {
        return keccak256(
            abi.encode(
                typeHash,
                record.version,
                keccak256(bytes(record.machineId)),
                keccak256(bytes(record.site)),
                record.hourStart,
                record.samples,
                record.gpuSeconds,
                record.energyWh,
                record.rateUsdcPerGpuHour,
                record.grossUsdc,
                record.tenantRef,
                record.prevHash
            )
        );
    }

    /// @notice The first rule that the record breaks, or `Valid`. Looks at no signature and no proof.
    /// @param record The record.
    /// @param gpus The machine's GPU count at that site in that hour, or zero if it was not listed there.
    function checkRules(Record calldata record, uint8 gpus) internal pure returns (Verdict) {
        uint256 samples = record.samples;
        uint256 gpuSeconds = record.gpuSeconds;
        uint256 rate = record.rateUsdcPerGpuHour;

        if (record.version != 1) return Verdict.WrongVersion;
        if (record.hourStart % 1 hours != 0) return Verdict.PartialHour;
        if (samples > 60) return Verdict.TooManySamples;
        if (gpuSeconds % 60 != 0) return Verdict.PartialMinute;
        if (rate > MAX_RATE) return Verdict.RateAboveLimit;
        // `samples` and `gpus` have eight bits each.
        unchecked {
            if (record.energyWh > MAX_WATTS * samples / 60) return Verdict.EnergyAboveLimit;
            if (record.grossUsdc != chargeDown(gpuSeconds, rate)) return Verdict.WrongGross;
            if (gpus == 0) return Verdict.MachineNotListed;
            if (gpuSeconds > 60 * samples * gpus) return Verdict.AboveCeiling;
        }
        return Verdict.Valid;
    }

    /// @notice Whether the two are of one machine, site and hour.
    function sameMachineHour(Record calldata a, Record calldata b) internal pure returns (bool) {
        return a.hourStart == b.hourStart && keccak256(bytes(a.machineId)) == keccak256(bytes(b.machineId))
            && keccak256(bytes(a.site)) == keccak256(bytes(b.site));
    }

    /// @notice The price of GPU time at an hourly rate, rounded down.
    function chargeDown(uint256 gpuSeconds, uint256 ratePerGpuHour) internal pure returns (uint256) {
        return gpuSeconds * ratePerGpuHour / 1 hours;
    }
}
