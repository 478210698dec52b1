// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";

import {ILedger} from "./interfaces/ILedger.sol";
import {IRegistry} from "./interfaces/IRegistry.sol";
import {Claim, Record, Verdict} from "./interfaces/Types.sol";
import {Ids} from "./libraries/Ids.sol";
import {FINALITY, POSTING_WINDOW} from "./libraries/Limits.sol";
import {MerkleTree} from "./libraries/MerkleTree.sol";
import {Records} from "./libraries/Records.sol";

/// @title The Sledger Ledger
/// @notice See `ILedger`. It has no owner and cannot be upgraded.
contract Ledger is ILedger, EIP712 {
    /// @dev An hour or a batch, in three slots. The key is stored as its place in the site's history, which
    /// an address would outgrow.
    struct Post {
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

    mapping(bytes32 site => mapping(uint256 hourStart => Post)) private _hours;
    mapping(bytes32 site => mapping(uint256 batch => Post)) private _batches;
    mapping(bytes32 site => uint32) private _batchCounts;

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
    function postSupplements(bytes32 site, uint32 batch, Summary calldata summary) external {
        (address key, uint32 keyCount,,) = REGISTRY.postingTerms(site, 0);
        if (msg.sender != key) revert NotPostingKey(site, msg.sender);
        uint32 expected = _batchCounts[site] + 1;
        if (batch != expected) revert BatchOutOfOrder(expected, batch);
        if (summary.recordCount == 0) revert EmptyBatch(batch);

        _batchCounts[site] = batch;
        _store(_batches[site][batch], summary, keyCount - 1);
        emit SupplementsPosted(site, batch, key, summary);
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
    function verifySupplement(uint32 batch, Claim calldata supplement, Claim calldata original)
        external
        view
        returns (bool)
    {
        return checkSupplement(batch, supplement, original) == Verdict.Valid;
    }

    /// @inheritdoc ILedger
    function isFinal(bytes32 site, uint64 hourStart) external view returns (bool) {
        return _isFinal(site, _hours[site][hourStart]);
    }

    /// @inheritdoc ILedger
    function isBatchFinal(bytes32 site, uint32 batch) external view returns (bool) {
        return _isFinal(site, _batches[site][batch]);
    }

    /// @inheritdoc ILedger
    function getHour(bytes32 site, uint64 hourStart) external view returns (PostedHour memory posted) {
        posted = _show(site, _hours[site][hourStart]);
        posted.late = posted.postedAt > uint256(hourStart) + 1 hours + POSTING_WINDOW;
    }

    /// @inheritdoc ILedger
    function getBatch(bytes32 site, uint32 batch) external view returns (PostedHour memory) {
        return _show(site, _batches[site][batch]);
    }

    /// @inheritdoc ILedger
    function nextBatch(bytes32 site) external view returns (uint32) {
        // Reverts for an unknown site, as `nextHour` does.
        REGISTRY.getSite(site);
        return _batchCounts[site] + 1;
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
        Verdict verdict = _checkRules(site, record);
        if (verdict != Verdict.Valid) return verdict;

        Post storage hour = _hours[site][record.hourStart];
        if (hour.postedAt == 0) return Verdict.HourNotPosted;
        (address key, bool voided) = _poster(site, hour);
        if (voided) return Verdict.HourVoid;
        return _checkEntry(hour, key, recordHash(record), signature, index, proof);
    }

    /// @inheritdoc ILedger
    function checkSupplement(uint32 batch, Claim calldata supplement, Claim calldata original)
        public
        view
        returns (Verdict)
    {
        Record calldata added = supplement.record;
        bytes32 site = Ids.pack(added.site);
        Verdict verdict = _checkRules(site, added);
        if (verdict != Verdict.Valid) return verdict;
        if (added.samples == 0) return Verdict.NothingAdded;

        Post storage post = _batches[site][batch];
        if (post.postedAt == 0) return Verdict.BatchNotPosted;
        (address key, bool voided) = _poster(site, post);
        if (voided) return Verdict.BatchVoid;
        verdict = _checkEntry(
            post, key, supplementHash(added), supplement.signature, supplement.index, supplement.proof
        );
        return verdict == Verdict.Valid ? _checkOriginal(added, original) : verdict;
    }

    /// @inheritdoc ILedger
    function recordHash(Record calldata record) public view returns (bytes32) {
        return _hashTypedDataV4(Records.structHash(record, Records.TYPEHASH));
    }

    /// @inheritdoc ILedger
    function supplementHash(Record calldata supplement) public view returns (bytes32) {
        return _hashTypedDataV4(Records.structHash(supplement, Records.SUPPLEMENT_TYPEHASH));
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

        // Nothing here can wrap: a key implies a count of keys, and the rest is far narrower than a word.
        unchecked {
            // A site's first hour follows nothing. Any other follows a posted hour, which also proves it whole.
            mapping(uint256 => Post) storage siteHours = _hours[site];
            (bool follows, uint256 countBefore) = (hourStart == firstHour, 0);
            if (hourStart > firstHour) {
                Post storage previous = siteHours[uint256(hourStart) - 1 hours];
                (follows, countBefore) = (previous.postedAt != 0, previous.recordCount);
            }
            Post storage hour = siteHours[hourStart];
            if (!follows || hour.postedAt != 0) revert HourOutOfOrder(nextHour(site), hourStart);
            if (block.timestamp < uint256(hourStart) + 1 hours) revert HourNotOver(hourStart);

            // The previous count was checked in its turn, and the Registry never changes an hour that has begun.
            uint256 machines = uint256(int256(countBefore) + countChange);
            if (summary.recordCount != machines) revert WrongCount(machines, summary.recordCount);
            _store(hour, summary, keyCount - 1);
        }
        emit HourPosted(site, hourStart, key, summary);
    }

    function _store(Post storage post, Summary calldata summary, uint32 keyIndex) private {
        (post.root, post.cid) = (summary.root, summary.cid);
        // In one statement, so that the compiler writes their slot once.
        (post.recordCount, post.gpuSeconds, post.energyWh, post.grossUsdc, post.postedAt, post.keyIndex) =
        (
            summary.recordCount,
            summary.gpuSeconds,
            summary.energyWh,
            summary.grossUsdc,
            uint40(block.timestamp),
            keyIndex
        );
    }

    function _show(bytes32 site, Post storage post) private view returns (PostedHour memory posted) {
        if (post.postedAt == 0) return posted;
        posted.summary =
            Summary(post.root, post.cid, post.recordCount, post.gpuSeconds, post.energyWh, post.grossUsdc);
        posted.postedAt = post.postedAt;
        (posted.key, posted.voided) = _poster(site, post);
    }

    function _isFinal(bytes32 site, Post storage post) private view returns (bool) {
        if (post.postedAt == 0 || block.timestamp <= post.postedAt + FINALITY) return false;
        (, bool voided) = _poster(site, post);
        return !voided;
    }

    /// @dev A key is judged by when it posted, not by the hour that it posted, which it could backdate.
    function _poster(bytes32 site, Post storage post) private view returns (address key, bool voided) {
        IRegistry.CustodianKey memory poster = REGISTRY.getKey(site, post.keyIndex);
        return (poster.key, poster.voidSince != 0 && post.postedAt >= poster.voidSince);
    }

    function _checkRules(bytes32 site, Record calldata record) private view returns (Verdict) {
        uint8 gpus = REGISTRY.gpusInService(site, Ids.pack(record.machineId), record.hourStart);
        return Records.checkRules(record, gpus);
    }

    function _checkEntry(
        Post storage post,
        address key,
        bytes32 hash,
        bytes calldata signature,
        uint32 index,
        bytes32[] calldata proof
    ) private view returns (Verdict) {
        (address signer, ECDSA.RecoverError fault,) = ECDSA.tryRecoverCalldata(hash, signature);
        if (fault != ECDSA.RecoverError.NoError) return Verdict.MalformedSignature;
        if (signer != key) return Verdict.WrongSigner;

        bool included =
            MerkleTree.includes(post.root, post.recordCount, index, MerkleTree.leafHash(hash), proof);
        return included ? Verdict.Valid : Verdict.BadProof;
    }

    /// @dev The other ceilings are in proportion to the samples, so the two together obey those too.
    function _checkOriginal(Record calldata added, Claim calldata original) private view returns (Verdict) {
        Record calldata record = original.record;
        if (!Records.sameMachineHour(added, record) || added.prevHash != recordHash(record)) {
            return Verdict.WrongOriginal;
        }
        if (checkRecord(record, original.signature, original.index, original.proof) != Verdict.Valid) {
            return Verdict.OriginalInvalid;
        }
        return record.samples + added.samples > 60 ? Verdict.TooManyTogether : Verdict.Valid;
    }
}
