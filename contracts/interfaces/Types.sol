// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice What one machine did in one hour: the signed fields of a record file.
/// @param version The format. Always 1.
/// @param machineId The machine, as listed in the Registry.
/// @param site The site that the machine belongs to.
/// @param hourStart Unix time of the start of the hour.
/// @param samples How many of the hour's 60 minutes the meter saw.
/// @param gpuSeconds GPU time on paying leases, summed over the machine's GPUs.
/// @param energyWh Energy that the whole machine drew.
/// @param rateUsdcPerGpuHour Price in 6-decimal base units. With several leases, their mean by time.
/// @param grossUsdc Rent for the hour in 6-decimal base units.
/// @param tenantRef Zero with no lease, the lease's ref with one, the hash of the lease lines with several.
/// @param prevHash Record hash of the machine's previous hour, or zero in its first.
struct Record {
    uint8 version;
    string machineId;
    string site;
    uint64 hourStart;
    uint8 samples;
    uint32 gpuSeconds;
    uint32 energyWh;
    uint64 rateUsdcPerGpuHour;
    uint64 grossUsdc;
    bytes32 tenantRef;
    bytes32 prevHash;
}

/// @notice A record or a supplement, with what shows that it was posted.
/// @param record The signed fields. A supplement's count only the minutes that it adds, and its `prevHash` is
/// the hash of the record that it adds them to.
/// @param signature The custodian's EIP-712 signature, as r, s, v.
/// @param index Its zero-based position in the tree of its hour or batch.
/// @param proof The sibling hashes from the leaf up.
struct Claim {
    Record record;
    bytes signature;
    uint32 index;
    bytes32[] proof;
}

/// @notice One tenant's part of a record.
struct LeaseLine {
    bytes32 tenantRef;
    uint32 gpuSeconds;
    uint64 rateUsdcPerGpuHour;
}

/// @notice `Valid`, or the first check that a record fails. The checks run in this order.
/// @dev A supplement's run in the same order, with `NothingAdded`, `BatchNotPosted` and `BatchVoid` in place of
/// `HourNotPosted` and `HourVoid`.
enum Verdict {
    Valid,
    // `version` is not 1.
    WrongVersion,
    // `hourStart` is not a multiple of 3,600.
    PartialHour,
    // `samples` is above 60.
    TooManySamples,
    // `gpuSeconds` is not a multiple of 60.
    PartialMinute,
    // The rate is above 10^10.
    RateAboveLimit,
    // `energyWh` is more than 100,000 W would draw in the sampled minutes.
    EnergyAboveLimit,
    // `grossUsdc` is not floor(gpuSeconds * rate / 3600).
    WrongGross,
    // The Registry does not list the machine at that site in that hour.
    MachineNotListed,
    // `gpuSeconds` is above 60 * samples * the machine's GPUs.
    AboveCeiling,
    // The Ledger has no root for that site and hour.
    HourNotPosted,
    // The key that posted the hour was revoked from a time at or before the post.
    HourVoid,
    // The signature is not 65 bytes with a low `s` and a `v` of 27 or 28, or no key could have made it.
    MalformedSignature,
    // The signer is not the key that posted the hour or batch.
    WrongSigner,
    // The proof does not lead from the record, at that index, to the root of the hour or batch.
    BadProof,
    // Only a supplement gets the rest. It has no samples.
    NothingAdded,
    // The site has no batch of that number.
    BatchNotPosted,
    // The key that posted the batch was revoked from a time at or before the post.
    BatchVoid,
    // The original is of another machine, site or hour, or its hash is not the supplement's `prevHash`.
    WrongOriginal,
    // `checkRecord` refuses the original.
    OriginalInvalid,
    // The original and the supplement have more than 60 samples between them.
    TooManyTogether
}
