// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {ILedger} from "../interfaces/ILedger.sol";
import {LeaseLine, Record} from "../interfaces/Types.sol";
import {Ids} from "../libraries/Ids.sol";
import {LeaseLines} from "../libraries/LeaseLines.sol";
import {Records} from "../libraries/Records.sol";

/// @title An example of a contract that consumes records
/// @notice Adds up what one tenant owes one site, from final records that anyone may bring.
contract UsageTally {
    ILedger public immutable LEDGER;
    bytes32 public immutable SITE;
    bytes32 public immutable TENANT_REF;

    /// @notice The rent proved so far, in 6-decimal base units.
    uint256 public owed;
    mapping(bytes32 machineId => mapping(uint64 hourStart => bool)) public counted;

    event Counted(bytes32 indexed machineId, uint64 indexed hourStart, uint256 charge);

    error OtherSite();
    error RecordInvalid();
    error HourNotFinal();
    error LinesDoNotMatch();
    error NoLineForTenant();
    error AlreadyCounted();

    constructor(ILedger ledger, bytes32 site, bytes32 tenantRef) {
        LEDGER = ledger;
        SITE = site;
        TENANT_REF = tenantRef;
    }

    /// @notice Adds the tenant's line of one record to `owed`, once.
    function count(
        Record calldata record,
        bytes calldata signature,
        uint32 index,
        bytes32[] calldata proof,
        LeaseLine[] calldata lines
    ) external {
        // Any site can put any tenant's ref in a record, so say whose word counts.
        if (Ids.pack(record.site) != SITE) revert OtherSite();
        if (!LEDGER.verifyRecord(record, signature, index, proof)) revert RecordInvalid();
        if (!LEDGER.isFinal(SITE, record.hourStart)) revert HourNotFinal();
        if (!LeaseLines.matchRecord(lines, record)) revert LinesDoNotMatch();

        // Keyed by machine and hour, not by hash: a dishonest tree can hold two records of one machine.
        bytes32 machineId = Ids.pack(record.machineId);
        if (counted[machineId][record.hourStart]) revert AlreadyCounted();
        counted[machineId][record.hourStart] = true;

        uint256 charge = _tenantCharge(lines);
        owed += charge;
        emit Counted(machineId, record.hourStart, charge);
    }

    /// @dev Reverts without the tenant's line, so that nobody can use up an hour by leaving it out.
    function _tenantCharge(LeaseLine[] calldata lines) private view returns (uint256) {
        for (uint256 i; i < lines.length; ++i) {
            LeaseLine calldata line = lines[i];
            if (line.tenantRef == TENANT_REF) {
                return Records.chargeDown(line.gpuSeconds, line.rateUsdcPerGpuHour);
            }
        }
        revert NoLineForTenant();
    }
}
