// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Claim, Record, Verdict} from "./Types.sol";

/// @title The Sledger Ledger
/// @notice Holds one Merkle root per site and hour, and verifies records against them. Minutes that
/// arrive after their hour has closed become supplements, which are posted in numbered batches.
/// @dev A site is named by its id as left-aligned ASCII: `bytes32("IAD-4")`. Times are Unix seconds.
interface ILedger {
    /// @notice What a custodian says about a finished hour. The Ledger checks the count, not the totals.
    /// @param root RFC 9162 SHA-256 root of the hour's record hashes, sorted by machine id.
    /// @param cid SHA-256 digest inside the bundle's CID, which is always version 1 and dag-pb.
    /// @param recordCount Number of records. It must equal the site's machines in that hour.
    /// @param gpuSeconds Sum over the records.
    /// @param energyWh Sum over the records.
    /// @param grossUsdc Sum over the records.
    struct Summary {
        bytes32 root;
        bytes32 cid;
        uint24 recordCount;
        uint40 gpuSeconds;
        uint40 energyWh;
        uint64 grossUsdc;
    }

    /// @notice An hour as the Ledger knows it. Every field is zero if it is not posted.
    /// @param summary What the custodian posted.
    /// @param postedAt When it did.
    /// @param key The custodian key that posted it, and so must have signed its records.
    /// @param late Whether that was more than 10 minutes after the hour's end.
    /// @param voided Whether a revocation of the key covers the post.
    struct PostedHour {
        Summary summary;
        uint64 postedAt;
        address key;
        bool late;
        bool voided;
    }

    /// @notice `key` posted the hour of `site` that starts at `hourStart`.
    event HourPosted(bytes32 indexed site, uint64 indexed hourStart, address key, Summary summary);

    /// @notice `key` posted a batch of supplements of `site`.
    event SupplementsPosted(bytes32 indexed site, uint32 indexed batch, address key, Summary summary);

    /// @notice The caller is not the site's current key, or that key is suspended.
    error NotPostingKey(bytes32 site, address caller);
    /// @notice Hours are posted once each, in order, with no gaps.
    error HourOutOfOrder(uint64 expected, uint64 given);
    /// @notice The hour has not ended by the chain's clock.
    error HourNotOver(uint64 hourStart);
    /// @notice The record count differs from the number of machines that the Registry lists for the hour.
    error WrongCount(uint256 expected, uint256 given);
    /// @notice Batches are posted once each, in order from 1, with no gaps.
    error BatchOutOfOrder(uint32 expected, uint32 given);
    /// @notice A batch holds at least one supplement.
    error EmptyBatch(uint32 batch);

    /// @notice Posts the site's next hour. Only the site's current, unsuspended key may.
    /// @param site The site.
    /// @param hourStart Must equal `nextHour(site)`, and the hour must be over.
    /// @param summary The hour's root, bundle, count and totals.
    function postHour(bytes32 site, uint64 hourStart, Summary calldata summary) external;

    /// @notice Posts consecutive hours, all or none, under the rules of `postHour`.
    /// @param site The site.
    /// @param firstHourStart The hour that `summaries[0]` describes.
    /// @param summaries One for each hour.
    function postHours(bytes32 site, uint64 firstHourStart, Summary[] calldata summaries) external;

    /// @notice Posts the site's next batch of supplements. Only the site's current, unsuspended key may.
    /// @param site The site.
    /// @param batch Must equal `nextBatch(site)`, so that a post which is sent again is refused.
    /// @param summary As for an hour, over supplement hashes sorted by machine id and then by hour. The count
    /// must not be zero, and is not otherwise checked.
    function postSupplements(bytes32 site, uint32 batch, Summary calldata summary) external;

    /// @notice Tells whether a record obeys the rules, was signed by the right key and is in a posted hour.
    /// @dev True can turn false until `isFinal`, if the key is revoked. A record can be shown any number of
    /// times, so a contract that pays for one must remember its machine and hour.
    /// @param record The record's signed fields.
    /// @param signature The custodian's EIP-712 signature, as r, s, v.
    /// @param index The record's zero-based position in the tree.
    /// @param proof The sibling hashes from the leaf up.
    /// @return Whether `checkRecord` says `Valid`.
    function verifyRecord(
        Record calldata record,
        bytes calldata signature,
        uint32 index,
        bytes32[] calldata proof
    ) external view returns (bool);

    /// @notice Like `verifyRecord`, but says what is wrong. Never reverts on a bad record.
    /// @param record The record's signed fields.
    /// @param signature The custodian's EIP-712 signature, as r, s, v.
    /// @param index The record's zero-based position in the tree.
    /// @param proof The sibling hashes from the leaf up.
    /// @return `Valid`, or the first check that fails.
    function checkRecord(
        Record calldata record,
        bytes calldata signature,
        uint32 index,
        bytes32[] calldata proof
    ) external view returns (Verdict);

    /// @notice Tells whether a supplement obeys a record's rules, was signed by the right key, is in a posted
    /// batch, and adds to a valid record without taking its hour past 60 samples.
    /// @dev The Ledger does not check that a record has only one supplement: several can verify, in one batch
    /// or in many. A contract that pays for one must remember its machine and hour, apart from the record's.
    /// True can turn false until both `isFinal` for the hour and `isBatchFinal` for the batch.
    /// @param batch The number of the batch, at the supplement's site.
    /// @param supplement The supplement, with its proof in that batch.
    /// @param original The record that it adds to, with its proof in its own hour.
    /// @return Whether `checkSupplement` says `Valid`.
    function verifySupplement(uint32 batch, Claim calldata supplement, Claim calldata original)
        external
        view
        returns (bool);

    /// @notice Like `verifySupplement`, but says what is wrong. Never reverts on a bad supplement or original.
    /// @param batch The number of the batch, at the supplement's site.
    /// @param supplement The supplement, with its proof in that batch.
    /// @param original The record that it adds to, with its proof in its own hour.
    /// @return `Valid`, or the first check that fails.
    function checkSupplement(uint32 batch, Claim calldata supplement, Claim calldata original)
        external
        view
        returns (Verdict);

    /// @notice The record's EIP-712 digest, which names it in the tree and in the next record's `prevHash`.
    function recordHash(Record calldata record) external view returns (bytes32);

    /// @notice The EIP-712 digest of these fields as a `Supplement`. It is never that of any `Record`.
    function supplementHash(Record calldata supplement) external view returns (bytes32);

    /// @notice Whether the hour was posted over seven days ago and is not void. True stays true forever.
    function isFinal(bytes32 site, uint64 hourStart) external view returns (bool);

    /// @notice The hour of `site` that starts at `hourStart`.
    function getHour(bytes32 site, uint64 hourStart) external view returns (PostedHour memory);

    /// @notice The start of the first hour that the site has not posted. Reverts for an unknown site.
    function nextHour(bytes32 site) external view returns (uint64);

    /// @notice Whether the batch was posted over seven days ago and is not void. True stays true forever.
    /// @dev It says nothing of the hours that the batch adds to. Ask `isFinal` too.
    function isBatchFinal(bytes32 site, uint32 batch) external view returns (bool);

    /// @notice A batch of `site`, in the form of an hour. `late` is always false.
    function getBatch(bytes32 site, uint32 batch) external view returns (PostedHour memory);

    /// @notice The number of the first batch that the site has not posted. Reverts for an unknown site.
    function nextBatch(bytes32 site) external view returns (uint32);

    /// @notice The Registry whose sites, machines and keys this Ledger follows.
    function registry() external view returns (address);
}
