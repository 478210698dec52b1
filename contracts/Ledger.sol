// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";

import {ILedger} from "./interfaces/ILedger.sol";
import {IRegistry} from "./interfaces/IRegistry.sol";
import {Record, Verdict} from "./interfaces/Types.sol";
import {Ids} from "./libraries/Ids.sol";
import {FINALITY, POSTING_WINDOW} from "./libraries/Limits.sol";
import {MerkleTree} from "./libraries/MerkleTree.sol";
import {Records} from "./libraries/Records.sol";

/// @title The Sledger Ledger
/// @notice See `ILedger`. It has no owner and cannot be upgraded.
contract Ledger is ILedger, EIP712 {
    /// @dev Three slots. The key is stored as its place in the site's history, which an address would outgrow.
    struct StoredHour {
        bytes32 root;
        bytes32 cid;
        uint24 recordCount;
        uint40 gpuSeconds;
        uint40 energyWh;
        uint64 grossUsdc;
        uint40 postedAt;
        uint32 keyIndex;
    }

    IRegistry private immutable REGISTRY;

    mapping(bytes32 site => mapping(uint256 hourStart => StoredHour)) private _hours;

    constructor(IRegistry registry_) EIP712("Sledger", "1") {
        REGISTRY = registry_;
    }

    /// @inheritdoc ILedger
    function postHour(bytes32 site, uint64 hourStart, Summary calldata summary) external {
        _post(site, hourStart, summary);
    }

    /// @inheritdoc ILedger
    function postHours(bytes32 site, uint64 firstHourStart, Summary[] calldata summaries) external {
        uint64 hourStart = firstHourStart;
        for (uint256 i; i < summaries.length; ++i) {
            _post(site, hourStart, summaries[i]);
            hourStart += 1 hours;
        }
    }

    /// @inheritdoc ILedger
    function verifyRecord(
        Record calldata record,
        bytes calldata signature,
        uint32 index,
        bytes32[] calldata proof
    ) external view returns (bool) {
        return checkRecord(record, signature, index, proof) == Verdict.Valid;
    }

    /// @inheritdoc ILedger
    function isFinal(bytes32 site, uint64 hourStart) external view returns (bool) {
        StoredHour storage hour = _hours[site][hourStart];
        if (hour.postedAt == 0 || block.timestamp <= hour.postedAt + FINALITY) return false;
        (, bool voided) = _poster(site, hour);
        return !voided;
    }

    /// @inheritdoc ILedger
    function getHour(bytes32 site, uint64 hourStart) external view returns (PostedHour memory posted) {
        StoredHour storage hour = _hours[site][hourStart];
        if (hour.postedAt == 0) return posted;
        posted.summary =
            Summary(hour.root, hour.cid, hour.recordCount, hour.gpuSeconds, hour.energyWh, hour.grossUsdc);
        posted.postedAt = hour.postedAt;
        posted.late = hour.postedAt > hourStart + 1 hours + POSTING_WINDOW;
        (posted.key, posted.voided) = _poster(site, hour);
    }

    /// @inheritdoc ILedger
    function registry() external view returns (address) {
        return address(REGISTRY);
    }

    /// @inheritdoc ILedger
    function checkRecord(
        Record calldata record,
        bytes calldata signature,
        uint32 index,
        bytes32[] calldata proof
    ) public view returns (Verdict) {
        bytes32 site = Ids.pack(record.site);
        uint256 gpus = REGISTRY.gpusInService(site, Ids.pack(record.machineId), record.hourStart);
        Verdict verdict = Records.checkRules(record, gpus);
        if (verdict != Verdict.Valid) return verdict;

        StoredHour storage hour = _hours[site][record.hourStart];
        if (hour.postedAt == 0) return Verdict.HourNotPosted;
        (address key, bool voided) = _poster(site, hour);
        if (voided) return Verdict.HourVoid;

        bytes32 hash = recordHash(record);
        (address signer, ECDSA.RecoverError fault,) = ECDSA.tryRecoverCalldata(hash, signature);
        if (fault != ECDSA.RecoverError.NoError) return Verdict.MalformedSignature;
        if (signer != key) return Verdict.WrongSigner;

        bool included =
            MerkleTree.includes(hour.root, hour.recordCount, index, MerkleTree.leafHash(hash), proof);
        return included ? Verdict.Valid : Verdict.BadProof;
    }

    /// @inheritdoc ILedger
    function recordHash(Record calldata record) public view returns (bytes32) {
        return _hashTypedDataV4(Records.structHash(record));
    }

    /// @inheritdoc ILedger
    /// @dev Posted hours have no gaps, so a binary search finds their end and no post pays to store it.
    function nextHour(bytes32 site) public view returns (uint64) {
        uint256 low = REGISTRY.getSite(site).firstHour / 1 hours;
        uint256 high = block.timestamp / 1 hours;
        while (low < high) {
            uint256 middle = (low + high) / 2;
            if (_hours[site][middle * 1 hours].postedAt == 0) high = middle;
            else low = middle + 1;
        }
        return uint64(low * 1 hours);
    }

    function _post(bytes32 site, uint64 hourStart, Summary calldata summary) private {
        (address key, uint32 keyCount, uint40 firstHour, int256 countChange) =
            REGISTRY.postingTerms(site, hourStart);
        if (msg.sender != key) revert NotPostingKey(site, msg.sender);

        // A site's first hour follows nothing. Any other follows a posted hour, which also proves it whole.
        mapping(uint256 => StoredHour) storage siteHours = _hours[site];
        StoredHour storage previous = siteHours[hourStart > firstHour ? hourStart - 1 hours : 0];
        bool follows = hourStart == firstHour || previous.postedAt != 0;
        if (!follows || siteHours[hourStart].postedAt != 0) revert HourOutOfOrder(nextHour(site), hourStart);
        if (block.timestamp < hourStart + 1 hours) revert HourNotOver(hourStart);

        // The previous count was checked in its turn, and the Registry never changes an hour that has begun.
        uint256 machines = uint256(int256(uint256(previous.recordCount)) + countChange);
        if (summary.recordCount != machines) revert WrongCount(machines, summary.recordCount);

        siteHours[hourStart] = StoredHour({
            root: summary.root,
            cid: summary.cid,
            recordCount: summary.recordCount,
            gpuSeconds: summary.gpuSeconds,
            energyWh: summary.energyWh,
            grossUsdc: summary.grossUsdc,
            postedAt: uint40(block.timestamp),
            keyIndex: keyCount - 1
        });
        emit HourPosted(site, hourStart, key, summary);
    }

    /// @dev A key is judged by when it posted, not by the hour that it posted, which it could backdate.
    function _poster(bytes32 site, StoredHour storage hour) private view returns (address key, bool voided) {
        IRegistry.CustodianKey memory poster = REGISTRY.getKey(site, hour.keyIndex);
        return (poster.key, poster.voidSince != 0 && hour.postedAt >= poster.voidSince);
    }
}
