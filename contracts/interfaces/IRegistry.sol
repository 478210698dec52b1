// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title The Sledger Registry
/// @notice Lists sites, their machines and meter keys, and the custodian keys that may post for them.
/// @dev Ids match `[A-Za-z0-9][A-Za-z0-9._-]{0,31}`, are passed as left-aligned ASCII, and are never reused.
/// Times are Unix seconds, and an hour is named by its start. A site, a machine or a meter key starts or ends
/// with the next hour at the earliest: an earlier time, zero included, is moved up rather than refused, because
/// a multisig is slow.
/// Governance is the contract's two-step owner.
interface IRegistry {
    /// @notice What the operator last logged about a machine. Records go on regardless, but the market books
    /// only a machine that is in service.
    enum Status {
        InService,
        Maintenance,
        GpuFault,
        SealBroken,
        ModuleReplaced,
        Retired
    }

    /// @param key The current custodian key. Zero before the first accepts, and after it is revoked.
    /// @param keyCount How many keys have served the site. The current one is the last.
    /// @param firstHour The first hour that the site must post.
    /// @param suspended Whether the current key is barred from posting.
    /// @param operator Who logs status and may suspend the key.
    /// @param machineCount How many machines were ever enrolled.
    /// @param revision Rises with each enrolment, retirement and change of meter key.
    /// @param nextKey The key that governance named and that has not accepted yet, or zero.
    struct Site {
        address key;
        uint32 keyCount;
        uint40 firstHour;
        bool suspended;
        address operator;
        uint32 machineCount;
        uint64 revision;
        address nextKey;
    }

    /// @param key The key's address.
    /// @param acceptedAt When it took over.
    /// @param voidSince Zero unless it is revoked. What it posted at or after this time is void.
    struct CustodianKey {
        address key;
        uint40 acceptedAt;
        uint40 voidSince;
    }

    /// @param key The address that signs the machine's samples.
    /// @param fromHour The first hour that it signs.
    struct MeterKey {
        address key;
        uint40 fromHour;
    }

    /// @param site The site that the machine belongs to, for good.
    /// @param gpus How many GPUs it has.
    /// @param firstHour The first hour with a record.
    /// @param lastHour The last hour with a record, or `type(uint40).max` while no end is set.
    /// @param status What the operator last logged.
    /// @param model The GPUs' model.
    /// @param meterKeys Its meter keys, oldest first.
    struct Machine {
        bytes32 site;
        uint8 gpus;
        uint40 firstHour;
        uint40 lastHour;
        Status status;
        string model;
        MeterKey[] meterKeys;
    }

    /// @param machineId An id that no machine has had, at any site.
    /// @param gpus From 1 to 64.
    /// @param firstHour The first hour with a record.
    /// @param meterKey The address that signs the machine's samples.
    /// @param model The GPUs' model.
    /// @param serials Serial numbers of the machine and its parts. They are kept in the event, not in storage.
    struct Enrolment {
        bytes32 machineId;
        uint8 gpus;
        uint40 firstHour;
        address meterKey;
        string model;
        string[] serials;
    }

    /// @notice A site was listed. `OperatorSet` and `KeyNamed` follow.
    event SiteAdded(bytes32 indexed site, uint40 firstHour);
    /// @notice The site has a new operator.
    event OperatorSet(bytes32 indexed site, address indexed operator);
    /// @notice `key` may take over the site. Zero means that the naming was withdrawn.
    event KeyNamed(bytes32 indexed site, address indexed key);
    /// @notice `key` took over, as number `keyIndex` in the site's history. Any suspension ends.
    event KeyAccepted(bytes32 indexed site, address indexed key, uint32 keyIndex);
    /// @notice `by` barred the site's key from posting.
    event KeySuspended(bytes32 indexed site, address indexed key, address by);
    /// @notice Governance lifted a suspension.
    event KeyResumed(bytes32 indexed site, address indexed key);
    /// @notice `key` can never post again, and what it posted at or after `voidSince` is void.
    event KeyRevoked(bytes32 indexed site, address indexed key, uint40 voidSince);
    /// @notice A machine was listed. `MeterKeySet` follows.
    event MachineEnrolled(
        bytes32 indexed site,
        bytes32 indexed machineId,
        uint8 gpus,
        uint40 firstHour,
        string model,
        string[] serials
    );
    /// @notice The machine's last hour was set or moved.
    event MachineRetired(bytes32 indexed site, bytes32 indexed machineId, uint40 lastHour);
    /// @notice `key` signs the machine's samples from `fromHour`, in place of any key set for then or later.
    event MeterKeySet(bytes32 indexed site, bytes32 indexed machineId, address key, uint40 fromHour);
    /// @notice The operator logged a status. `photos` is the digest in a folder's CID, or zero.
    event StatusLogged(
        bytes32 indexed site, bytes32 indexed machineId, Status status, bytes32 photos, string note
    );
    /// @notice The operator inspected a seal. `photos` is the digest in a folder's CID, or zero.
    event SealInspected(
        bytes32 indexed site, bytes32 indexed machineId, bool intact, bytes32 photos, string note
    );

    /// @notice The id does not match the pattern.
    error InvalidId(bytes32 id);
    /// @notice The id was used before.
    error IdTaken(bytes32 id);
    /// @notice No such site is listed.
    error UnknownSite(bytes32 site);
    /// @notice No such machine is listed.
    error UnknownMachine(bytes32 machineId);
    /// @notice The address never served as a custodian key.
    error UnknownKey(address key);
    /// @notice An operator or a meter key cannot be the zero address.
    error ZeroAddress();
    /// @notice The time is not a multiple of 3,600.
    error NotWholeHour(uint40 time);
    /// @notice A machine has from 1 to 64 GPUs.
    error InvalidGpuCount(bytes32 machineId, uint8 gpus);
    /// @notice A site can enrol 1,000,000 machines in its life.
    error SiteFull(bytes32 site);
    /// @notice The machine's last hour has passed.
    error AlreadyRetired(bytes32 machineId, uint40 lastHour);
    /// @notice An address that has been governance or an operator is never a custodian key, nor the reverse.
    error RoleConflict(address account);
    /// @notice A custodian key serves one site, once.
    error KeyAlreadyUsed(address key);
    /// @notice The caller is not the key that governance named for the site.
    error NotNamedKey(bytes32 site, address caller);
    /// @notice The caller is not the site's operator.
    error NotOperator(bytes32 site, address caller);
    /// @notice The site has no key, or its key is already suspended.
    error NoKeyToSuspend(bytes32 site);
    /// @notice `key` is not the site's current key, or is not suspended.
    error NotSuspended(bytes32 site, address key);
    /// @notice The key is revoked, and this call would void nothing more.
    error AlreadyRevoked(address key, uint40 voidSince);
    /// @notice Governance cannot be given up: no key could be replaced afterwards.
    error GovernanceRequired();

    /// @notice Lists a site and names its first custodian key. Governance only.
    /// @param site A new id.
    /// @param firstHour The first hour that the site must post.
    /// @param operator Who logs status and may suspend the key.
    /// @param key The first custodian key, which must then accept. Zero leaves it to `nameKey`.
    function addSite(bytes32 site, uint40 firstHour, address operator, address key) external;

    /// @notice Replaces the site's operator. Governance only.
    function setOperator(bytes32 site, address operator) external;

    /// @notice Names the site's next key, or with zero withdraws the naming. Governance only.
    /// @dev The current key goes on posting until the next accepts, so a mistyped address stops nothing.
    function nameKey(bytes32 site, address key) external;

    /// @notice Makes the caller the site's key. Only the named key may. Posted hours stay verifiable.
    function acceptKey(bytes32 site) external;

    /// @notice Bars the site's key from posting, at once. The site's operator or governance only.
    /// @dev Also withdraws a named key, which is likely to lie on the same stolen host.
    function suspendKey(bytes32 site) external;

    /// @notice Lets a suspended key post again. Governance only.
    /// @dev The key is named, so that a slow multisig cannot lift a later suspension of another.
    function resumeKey(bytes32 site, address key) external;

    /// @notice Ends a key, current or former, and voids what it posted since a time. Governance only.
    /// @dev Can be repeated to reach further back. A void hour is never replaced.
    /// A key that is named and has not accepted stays named: withdraw it with `nameKey`.
    /// @param key The key.
    /// @param since The first post time to void. It is held between seven days ago and now.
    function revokeKey(address key, uint40 since) external;

    /// @notice Lists machines at a site, all or none. Governance only.
    /// @dev A first hour before the site's own is moved up to it.
    function enrolMachines(bytes32 site, Enrolment[] calldata enrolments) external;

    /// @notice Sets the machine's last hour, which can be moved until it has passed. Governance only.
    /// @dev The hour under way always keeps its record. A machine that has not started can be left with none.
    /// An end cannot be removed: to call a retirement off, move it far ahead.
    function retireMachine(bytes32 machineId, uint40 lastHour) external;

    /// @notice Changes the machine's meter key from an hour on. Governance only.
    function setMeterKey(bytes32 machineId, address key, uint40 fromHour) external;

    /// @notice Logs a change of status. The site's operator only.
    /// @param machineId The machine.
    /// @param status Its new status.
    /// @param photos SHA-256 digest inside the CID of a folder of photos, or zero.
    /// @param note Free text.
    function logStatus(bytes32 machineId, Status status, bytes32 photos, string calldata note) external;

    /// @notice Logs a seal inspection, and the status `SealBroken` if it failed. The site's operator only.
    /// @param machineId The machine.
    /// @param intact Whether the seal was whole.
    /// @param photos SHA-256 digest inside the CID of a folder of photos, or zero.
    /// @param note Free text.
    function logInspection(bytes32 machineId, bool intact, bytes32 photos, string calldata note) external;

    /// @notice A site. Reverts if it is unknown.
    function getSite(bytes32 site) external view returns (Site memory);

    /// @notice A machine. Reverts if it is unknown.
    function getMachine(bytes32 machineId) external view returns (Machine memory);

    /// @notice Up to `limit` of the site's machines from number `offset`, in order of enrolment.
    function getMachines(bytes32 site, uint32 offset, uint32 limit)
        external
        view
        returns (bytes32[] memory machineIds, Machine[] memory machines);

    /// @notice Number `keyIndex` in the site's key history, or zeros past its end.
    function getKey(bytes32 site, uint32 keyIndex) external view returns (CustodianKey memory);

    /// @notice The machine's GPU count if it belonged to `site` in that hour, and otherwise zero.
    function gpusInService(bytes32 site, bytes32 machineId, uint64 hourStart) external view returns (uint8);

    /// @notice What the Ledger needs to take a post, in one call.
    /// @return key The key that may post now. Zero if there is none or it is suspended.
    /// @return keyCount Its position in the site's key history, plus one.
    /// @return firstHour The site's first hour.
    /// @return countChange How many more machines the site has in that hour than in the one before.
    function postingTerms(bytes32 site, uint64 hourStart)
        external
        view
        returns (address key, uint32 keyCount, uint40 firstHour, int256 countChange);
}
