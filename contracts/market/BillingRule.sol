// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {Claim, LeaseLine, Verdict} from "../interfaces/Types.sol";
import {Ids} from "../libraries/Ids.sol";
import {LeaseLines} from "../libraries/LeaseLines.sol";
import {EVIDENCE_WINDOW} from "../libraries/Limits.sol";
import {MarketPart} from "./MarketPart.sol";

/// @title What counts as evidence, for the Leases and the Rentals alike
abstract contract BillingRule is IBillingRule, MarketPart {
    /// @dev The booking's line in a verified record, or zero if the record shows that it has none.
    function _provedGpuSeconds(
        uint256 id,
        bytes32 machineId,
        Claim calldata claim,
        LeaseLine[] calldata lines
    ) internal view returns (uint256) {
        uint64 hourStart = claim.record.hourStart;
        if (Ids.pack(claim.record.machineId) != machineId) revert WrongMachine(machineId);
        if (_isOverdue(hourStart)) revert EvidenceTooLate(hourStart, uint64(_deadline(hourStart)));
        Verdict verdict = LEDGER.checkRecord(claim.record, claim.signature, claim.index, claim.proof);
        if (verdict != Verdict.Valid) revert RecordInvalid(verdict);
        if (!LeaseLines.matchRecord(lines, claim.record)) revert WrongLines();

        bytes32 ref = keccak256(abi.encode(block.chainid, address(this), id));
        for (uint256 i; i < lines.length; ++i) {
            if (lines[i].tenantRef == ref) return lines[i].gpuSeconds;
        }
        // A record of several lines also matches one line of its own fields. No booking has such a ref.
        if (lines.length == 1 && MARKET.idOf(lines[0].tenantRef) == 0) revert AmbiguousLine();
        return 0;
    }

    function _openBooking(uint256 id) internal view returns (IMarket.Booking memory booking) {
        booking = MARKET.getBooking(id);
        if (!booking.isOpen || booking.rule != address(this)) revert NotOpen(id);
    }

    function _isOverdue(uint256 hourStart) internal view returns (bool) {
        return block.timestamp >= _deadline(hourStart);
    }

    function _deadline(uint256 hourStart) private pure returns (uint256) {
        return hourStart + 1 hours + EVIDENCE_WINDOW;
    }
}
