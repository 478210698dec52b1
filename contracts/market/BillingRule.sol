// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IAdmissions} from "../interfaces/IAdmissions.sol";
import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IRegistry} from "../interfaces/IRegistry.sol";
import {Extensions} from "../libraries/Extensions.sol";
import {TALLY_WINDOW, Tallies} from "../libraries/Tallies.sol";
import {MarketPart} from "./MarketPart.sol";

/// @title What counts as evidence, for the Leases and the Rentals alike
abstract contract BillingRule is IBillingRule, MarketPart {
    using Extensions for Extensions.Term[255];

    // Enough for a machine with hundreds of meter keys.
    uint256 private constant MACHINE_GAS = 1_000_000;

    IAdmissions internal immutable ADMISSIONS;
    bytes32 private immutable DOMAIN;
    uint256 private immutable CHAIN_ID;

    mapping(uint256 id => Extensions.Term[255]) internal _extensions;

    constructor(IAdmissions admissions)
        MarketPart(IMarket(admissions.market()), ILedger(admissions.ledger()))
    {
        ADMISSIONS = admissions;
        DOMAIN = Tallies.domain(admissions.ledger());
        CHAIN_ID = block.chainid;
    }

    /// @inheritdoc IBillingRule
    function claim(Tally[] calldata tallies) external {
        for (uint256 i; i < tallies.length; ++i) {
            Tally calldata tally = tallies[i];
            IMarket.Standing memory booking = MARKET.standingOf(tally.id);
            if (booking.rule != address(this)) continue;
            IMarket.Backing memory backing = MARKET.backingOf(booking.id);
            _check(tally, backing);
            _judge(booking, backing, tally.firstHour, Tallies.counts(tally));
        }
    }

    /// @inheritdoc IBillingRule
    function settle(uint256 id) external {
        _settle(_openBooking(id));
    }

    /// @inheritdoc IBillingRule
    function settleMany(uint256[] calldata ids) external {
        for (uint256 i; i < ids.length; ++i) {
            IMarket.Standing memory booking = MARKET.standingOf(ids[i]);
            if (booking.rule == address(this)) _settle(booking);
        }
    }

    /// @inheritdoc IBillingRule
    function dueOf(uint256[] calldata ids) external view returns (Due[] memory due) {
        due = new Due[](ids.length);
        for (uint256 i; i < ids.length; ++i) {
            IMarket.Standing memory booking = MARKET.standingOf(ids[i]);
            if (booking.rule != address(this)) continue;
            bool holdsFreedGpus = booking.inTable && block.timestamp >= booking.end;
            due[i] = _due(booking, MARKET.backingOf(ids[i]));
            if (holdsFreedGpus) due[i].needsSettling = true;
        }
    }

    /// @inheritdoc IBillingRule
    function ratesAt(bytes32[] calldata refs, uint256 time) external view returns (uint64[] memory rates) {
        rates = new uint64[](refs.length);
        for (uint256 i; i < refs.length; ++i) {
            uint256 id = idOf(refs[i]);
            if (id == 0) continue;
            IMarket.Standing memory booking = MARKET.standingOf(id);
            Extensions.Schedule memory schedule = Extensions.Schedule(booking.rate, _extensionCount(id));
            rates[i] = _extensions[id].termAt(schedule, Math.saturatingSub(time, booking.start)).rate;
        }
    }

    /// @inheritdoc IBillingRule
    function tallyHash(Tally calldata tally) external view returns (bytes32) {
        return Tallies.digest(tally, DOMAIN, MARKET.backingOf(tally.id).machineId, _ref(tally.id));
    }

    /// @inheritdoc IBillingRule
    function idOf(bytes32 ref) public view virtual returns (uint256);

    /// @dev The tally has been checked.
    function _judge(
        IMarket.Standing memory booking,
        IMarket.Backing memory backing,
        uint256 firstHour,
        uint256[] calldata gpuMinutes
    ) internal virtual;

    function _settle(IMarket.Standing memory booking) internal virtual;

    /// @dev Like `_forcedEnd`, and evicts a provider that it finds replaced, so that the ending stays.
    function _applyForcedEnd(IMarket.Backing memory backing, uint32 revision)
        internal
        returns (uint256 end, bool isGuess)
    {
        bool mustEvict;
        (end, isGuess, mustEvict) = _forcedEnd(backing, revision);
        if (mustEvict) MARKET.evictBond(backing.site, backing.provider);
    }

    function _due(IMarket.Standing memory booking, IMarket.Backing memory backing)
        internal
        view
        virtual
        returns (Due memory);

    function _extensionCount(uint256 id) internal view virtual returns (uint256);

    /// @dev When governance ended the booking, or a time that never comes. The Registry does not keep when an
    /// operator was replaced, so that time is a guess, which may be late.
    /// @param backing The booking's.
    /// @param revision The site's when the booking's end was admitted. While it stands, the machine is as it was.
    function _forcedEnd(IMarket.Backing memory backing, uint32 revision)
        internal
        view
        returns (uint256 end, bool isGuess, bool mustEvict)
    {
        IRegistry.Site memory site = REGISTRY.getSite(backing.site);
        mustEvict = backing.evictedAt == 0 && site.operator != backing.provider;
        isGuess = mustEvict || backing.evictedAt != 0;
        end = mustEvict ? block.timestamp : isGuess ? backing.evictedAt : type(uint256).max;
        if (uint32(site.revision) == revision) return (end, isGuess, mustEvict);

        // Governance could list so many keys that no claim fits in a block, and then collect the penalties.
        uint256 gasBefore = gasleft();
        try ADMISSIONS.signsUntil{gas: MACHINE_GAS}(backing.machineId, backing.keyIndex) returns (
            uint256 until
        ) {
            // Until then, governance can take the change back.
            if (until <= block.timestamp) end = Math.min(end, until);
        } catch {
            if (gasBefore < 2 * MACHINE_GAS) revert GasTooLow();
            (end, isGuess) = (Math.min(end, block.timestamp), true);
        }
    }

    /// @dev An extension passes every check of a new booking, and keeps its provider and its meter key.
    function _readmit(IMarket.Standing memory booking, uint256 until, uint256 extensions)
        internal
        returns (bytes32 machineId, IMarket.Admission memory admission)
    {
        if (msg.sender != booking.renter) revert NotParty(booking.id, msg.sender);
        if (booking.start == 0 || block.timestamp >= booking.end || extensions == type(uint8).max) {
            revert NotExtendable(booking.id);
        }
        IMarket.Backing memory backing = MARKET.backingOf(booking.id);
        admission = ADMISSIONS.enter(backing.machineId, until);
        if (admission.offerId != booking.offerId || admission.keyIndex != backing.keyIndex) {
            revert NotExtendable(booking.id);
        }
        machineId = backing.machineId;
    }

    function _openBooking(uint256 id) internal view returns (IMarket.Standing memory booking) {
        booking = MARKET.standingOf(id);
        if (booking.rule != address(this)) revert NotOpen(id);
    }

    function _ref(uint256 id) internal view returns (bytes32) {
        return keccak256(abi.encode(CHAIN_ID, address(this), id));
    }

    /// @dev The first hour whose tally is still taken.
    function _oldestOpenHour() internal view returns (uint256) {
        unchecked {
            return _thisHour() - TALLY_WINDOW;
        }
    }

    function _thisHour() internal view returns (uint256) {
        unchecked {
            return block.timestamp - block.timestamp % 1 hours;
        }
    }

    function _check(Tally calldata tally, IMarket.Backing memory backing) private view {
        (uint256 firstHour, uint256 length) = (tally.firstHour, tally.gpuMinutes.length * 1 hours);
        if (
            length == 0 || length > TALLY_WINDOW || firstHour % 1 hours != 0
                || firstHour + length > block.timestamp
        ) revert InvalidTally(tally.id);
        bytes32 digest = Tallies.digest(tally, DOMAIN, backing.machineId, _ref(tally.id));
        if (!Tallies.isSignedBy(digest, tally.signature, backing.meter)) {
            revert TallyNotSigned(tally.id, backing.meter);
        }
    }
}
