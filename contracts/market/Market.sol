// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

// Arguments in memory take less code, and this contract is at the limit of size.
// solhint-disable gas-calldata-parameters

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {ILeases} from "../interfaces/ILeases.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IMarketPart} from "../interfaces/IMarketPart.sol";
import {ISettlement} from "../interfaces/ISettlement.sol";
import {Gpus} from "../libraries/Gpus.sol";
import {BPS, MAX_GPUS} from "../libraries/Limits.sol";
import {Pricing} from "../libraries/Pricing.sol";
import {Bonds} from "./Bonds.sol";
import {Vault} from "./Vault.sol";

/// @title Sledger's market
/// @notice See `IMarket`. It has no owner and cannot be upgraded.
contract Market is IMarket, Bonds {
    using Gpus for uint256;
    using Pricing for Policy;
    using Pricing for Price;

    /// @dev A `Booking` in two slots. The widths hold until the year 2106, and for the longest rental at the top rate.
    struct Held {
        address renter;
        uint32 start;
        uint32 end;
        uint24 offerId;
        uint8 flags;
        uint64 gpus;
        uint24 listing;
        // It is beside the money, which closing changes anyway.
        bool isOpen;
        uint40 rate;
        uint56 locked;
        uint32 older;
        uint32 newer;
    }

    /// @dev What a machine's bookings share, until its meter key or its provider changes.
    struct Listing {
        bytes32 machineId;
        address meter;
        uint32 keyIndex;
    }

    /// @dev A GPU's last booking stays in its place, which makes the next one cheaper. It counts while `IN_TABLE`.
    struct Table {
        uint24 listing;
        uint32 offerId;
        uint32 keyIndex;
        uint8 gpuCount;
        // The ids, eight to a word.
        uint256[MAX_GPUS / 8] ids;
    }

    /// @dev An `Offer` without its model.
    struct Pledge {
        bytes32 site;
        address provider;
        uint8 noticeHours;
        Policy policy;
        Price price;
    }

    uint8 private constant LEASE = 1;
    uint8 private constant IN_TABLE = 2;
    uint8 private constant SHED = 4;

    uint256 private constant MOST_SHED = 16;
    uint256 private constant MAX_NOTICE_HOURS = 72;
    uint256 private constant MAX_URL_BYTES = 200;

    address private immutable LEASES;
    address private immutable RENTALS;
    address private immutable CHALLENGES;
    uint16 private immutable MAX_STEP_BPS;
    uint256 private immutable CHAIN_ID;

    uint24 private _offerCount;
    uint24 private _listingCount;
    uint32 private _bookingCount;

    mapping(uint256 offerId => Pledge) private _offers;
    /// @dev The model and the node's URL. As a pair they share their code, which the size limit needs.
    mapping(uint256 offerId => string[2]) private _texts;
    mapping(bytes32 class => uint32 offerId) private _offerIds;
    mapping(uint256 id => Held) private _bookings;
    mapping(uint256 id => Listing) private _listings;
    mapping(bytes32 machineId => Table) private _tables;

    /// @dev The four parts are deployed first, with the address that this contract will have.
    constructor(
        ISettlement settlement,
        address admissions,
        address leases,
        address rentals,
        address challenges,
        Terms memory terms_
    ) Vault(settlement.token()) Bonds(settlement, admissions, terms_) {
        if (terms_.maxStepBps > BPS) revert InvalidTerms();
        _wired(admissions, settlement);
        LEASES = _wired(leases, settlement);
        RENTALS = _wired(rentals, settlement);
        CHALLENGES = _wired(challenges, settlement);
        MAX_STEP_BPS = terms_.maxStepBps;
        CHAIN_ID = block.chainid;
    }

    /// @inheritdoc IMarket
    function setOffer(
        bytes32 site,
        string memory model,
        uint64 rate,
        Policy memory policy,
        uint8 noticeHours,
        string memory nodeUrl
    ) external returns (uint32 offerId) {
        _requireNotInvoiced(site);
        _ownBond(site);
        if (!policy.isValid() || noticeHours > MAX_NOTICE_HOURS || bytes(nodeUrl).length > MAX_URL_BYTES) {
            revert InvalidPolicy();
        }
        bytes32 class = _class(site, msg.sender, model);
        offerId = _offerIds[class];
        if (offerId == 0) {
            offerId = _offerIds[class] = ++_offerCount;
            Pledge storage added = _offers[offerId];
            (added.site, added.provider) = (site, msg.sender);
        }

        Pledge storage offer = _offers[offerId];
        Price memory price = _priceNow(offer);
        // The signal rests while the rate cannot move, and so starts from where the rate would rest.
        if (offer.policy.floor == offer.policy.ceiling) price.signal = Pricing.target(policy.targetPercent);
        price.rate = policy.bounded(rate == 0 ? price.rate : rate);
        (offer.policy, offer.price) = (policy, price);
        offer.noticeHours = noticeHours;
        _texts[offerId] = [model, nodeUrl];
        emit OfferSet(site, offerId, model, price.rate, policy);
    }

    /// @inheritdoc IMarket
    function open(Request calldata request, Admission calldata admission) external returns (uint256 id) {
        if (msg.sender != LEASES && msg.sender != RENTALS) revert NotMarketContract(msg.sender);
        id = ++_bookingCount;
        Table storage table = _tables[request.machineId];
        if (table.offerId != admission.offerId || table.keyIndex != admission.keyIndex) {
            (table.listing, table.offerId) = (++_listingCount, uint32(admission.offerId));
            (table.keyIndex, table.gpuCount) = (uint32(admission.keyIndex), uint8(admission.gpuCount));
            _listings[table.listing] = Listing(request.machineId, admission.meter, uint32(admission.keyIndex));
        }
        _takeGpus(id, table, request.machineId, request.gpus, admission);

        Held storage booking = _bookings[id];
        (booking.renter, booking.start, booking.end, booking.offerId, booking.flags) =
        (
            request.renter,
            uint32(request.start),
            SafeCast.toUint32(request.end),
            uint24(admission.offerId),
            msg.sender == LEASES ? IN_TABLE | LEASE : IN_TABLE
        );
        (booking.gpus, booking.listing, booking.isOpen, booking.rate) =
        (request.gpus, table.listing, true, uint40(request.rate));
        _cover(id, booking, admission.site, _bonds[admission.site][admission.provider], request.locked);
        emit Booked(admission.site, id, msg.sender, _ref(msg.sender, id), request);
    }

    /// @inheritdoc IMarket
    function begin(uint256 id, address caller, uint256 duration) external {
        (Held storage booking, Pledge storage offer) = _callersBooking(id);
        if (booking.start != 0) revert ILeases.AlreadyReady(id);
        if (!_speaksFor(offer, caller)) revert IBillingRule.NotParty(id, caller);
        if (block.timestamp >= booking.end || !_is(booking, IN_TABLE)) {
            revert ILeases.ReadyTooLate(id, booking.end);
        }
        _reschedule(id, booking, offer, block.timestamp, block.timestamp + duration);
    }

    /// @inheritdoc IMarket
    function extend(uint256 id, uint256 end, uint256 added) external {
        (Held storage booking, Pledge storage offer) = _callersBooking(id);
        // Its GPUs may be another's by now.
        if (!_is(booking, IN_TABLE)) revert NotOpen(id);
        if (offer.price.inUse > offer.policy.capacity) {
            revert CapacityReached(_listings[booking.listing].machineId, 0);
        }
        Stake storage bond = _bondOf(offer);
        _uncover(booking, bond);
        _cover(id, booking, offer.site, bond, added);
        _reschedule(id, booking, offer, booking.start, end);
    }

    /// @inheritdoc IMarket
    function update(uint256 id, Update calldata change) external returns (uint256 penalty) {
        (Held storage booking, Pledge storage offer) = _callersBooking(id);
        (bytes32 site, address provider, address renter) = (offer.site, offer.provider, booking.renter);
        Stake storage bond = _bonds[site][provider];
        bool closes = change.closes;
        _endBy(id, booking, offer, closes ? Math.min(change.end, block.timestamp) : change.end);

        uint256 freed = booking.locked - change.kept;
        if (freed != 0) {
            // Each of these amounts is a part of what was locked.
            uint256 released = freed - change.paid - change.fee;
            booking.locked = uint56(change.kept);
            if (!_is(booking, SHED)) bond.reserved -= uint72(freed);
            _unlock(renter, provider, uint128(change.paid));
            _unlock(renter, TREASURY, uint128(change.fee));
            _unlock(renter, renter, uint128(released));
            emit Unlocked(site, id, change.paid, change.fee, released);
        }
        if (change.penalty != 0) {
            // It never takes the cover of other bookings.
            penalty = Math.min(change.penalty, bond.leaving + _free(bond));
            _take(bond, uint128(penalty));
            _unlock(provider, renter, uint128(penalty));
            emit Penalised(site, id, penalty);
        }
        if (closes) {
            if (!_is(booking, SHED)) _uncover(booking, bond);
            booking.isOpen = false;
        }
    }

    /// @inheritdoc IMarket
    function slash(bytes32 site, address provider, address challenger) external {
        if (msg.sender != CHALLENGES) revert NotMarketContract(msg.sender);
        _slash(site, provider, challenger);
        shed(site, provider);
    }

    /// @inheritdoc IMarket
    function holdersOf(bytes32 machineId) external view returns (uint256 time, Holder[] memory holders) {
        Table storage table = _tables[machineId];
        // Once the machine has been booked, nothing that governance does can keep this from its meter.
        holders = new Holder[](table.gpuCount != 0 ? table.gpuCount : ADMISSIONS.gpusOf(machineId));
        for (uint256 position; position < holders.length; ++position) {
            uint256 id = _lastOn(table, position);
            Held storage booking = _bookings[id];
            if (_is(booking, IN_TABLE) && booking.start != 0) {
                holders[position] = Holder(_ref(_ruleOf(booking), id), booking.start, booking.end);
            }
        }
        return (block.timestamp, holders);
    }

    /// @inheritdoc IMarket
    function ratesOf(bytes32[] calldata refs) external view returns (uint64[] memory rates) {
        rates = new uint64[](refs.length);
        for (uint256 i; i < refs.length; ++i) {
            rates[i] = _bookings[idOf(refs[i])].rate;
        }
    }

    /// @inheritdoc IMarket
    function speaksFor(uint32 offerId, address account) external view returns (bool) {
        return _speaksFor(_offers[offerId], account);
    }

    /// @inheritdoc IMarket
    function offerFor(bytes32 machineId, bytes32 site, address operator, string memory model)
        external
        view
        returns (uint32 offerId)
    {
        _requireNotInvoiced(site);
        offerId = _offerIds[_class(site, operator, model)];
        if (offerId == 0 || _bonds[site][operator].until != 0) revert NotOffered(machineId);
    }

    /// @inheritdoc IMarket
    function availability(bytes32 machineId, uint40 until)
        external
        view
        returns (uint32 offerId, uint64 freeGpus, uint32 freeSlots)
    {
        Admission memory admission = ADMISSIONS.admit(machineId, until);
        offerId = uint32(admission.offerId);
        (uint256 gpus, uint256 slots,) = _room(_tables[machineId], admission.gpuCount, offerId);
        (freeGpus, freeSlots) = (uint64(gpus), uint32(slots));
    }

    /// @inheritdoc IMarket
    function getOffer(uint32 offerId) external view returns (Offer memory shown) {
        Pledge storage offer = _offers[offerId];
        (shown.site, shown.provider, shown.model) = (offer.site, offer.provider, _texts[offerId][0]);
        (shown.policy, shown.price) = (offer.policy, _priceNow(offer));
    }

    /// @inheritdoc IMarket
    function modelOf(uint32 offerId) external view returns (string memory) {
        return _texts[offerId][0];
    }

    /// @inheritdoc IMarket
    function detailsOf(uint32 offerId) external view returns (uint8 noticeHours, string memory nodeUrl) {
        return (_offers[offerId].noticeHours, _texts[offerId][1]);
    }

    /// @inheritdoc IMarket
    function getBookings(uint256[] calldata ids) external view returns (Booking[] memory bookings) {
        bookings = new Booking[](ids.length);
        for (uint256 i; i < ids.length; ++i) {
            bookings[i] = getBooking(ids[i]);
        }
    }

    /// @inheritdoc IMarket
    function standingOf(uint256 id) external view returns (Standing memory shown) {
        Held storage booking = _bookings[id];
        shown.id = id;
        if (booking.isOpen) shown.rule = _ruleOf(booking);
        (shown.renter, shown.start, shown.end) = (booking.renter, booking.start, booking.end);
        (shown.inTable, shown.gpuCount) = (_is(booking, IN_TABLE), Gpus.count(booking.gpus));
        (shown.rate, shown.locked) = (booking.rate, booking.locked);
        shown.offerId = booking.offerId;
    }

    /// @inheritdoc IMarket
    function backingOf(uint256 id) external view returns (Backing memory shown) {
        Held storage booking = _bookings[id];
        Listing storage listing = _listings[booking.listing];
        Pledge storage offer = _offers[booking.offerId];
        (shown.machineId, shown.meter, shown.keyIndex) = (listing.machineId, listing.meter, listing.keyIndex);
        (shown.site, shown.provider, shown.evictedAt) = (offer.site, offer.provider, _bondOf(offer).until);
    }

    /// @inheritdoc IMarket
    function offerCount() external view returns (uint32) {
        return _offerCount;
    }

    /// @inheritdoc IMarket
    function bookingCount() external view returns (uint64) {
        return _bookingCount;
    }

    /// @inheritdoc IMarket
    function terms() external view returns (Terms memory) {
        return Terms(TREASURY, COOL_DOWN, SLASH_BPS, REWARD_BPS, MAX_STEP_BPS);
    }

    /// @inheritdoc IMarket
    function parts() external view returns (address, address, address, address) {
        return (address(SETTLEMENT), LEASES, RENTALS, CHALLENGES);
    }

    /// @inheritdoc IMarket
    function shed(bytes32 site, address provider) public {
        Stake storage bond = _bonds[site][provider];
        for (uint256 i; i < MOST_SHED && bond.reserved > bond.amount; ++i) {
            uint256 id = bond.newestBooking;
            Held storage booking = _bookings[id];
            booking.flags |= SHED;
            _uncover(booking, bond);
            _endBy(id, booking, _offers[booking.offerId], bond.until == 0 ? block.timestamp : bond.until);
            emit Shed(site, id);
        }
    }

    /// @inheritdoc IMarket
    function idOf(bytes32 ref) public view returns (uint256 id) {
        for (uint256 i; id == 0 && i < 2; ++i) {
            id = IBillingRule(i == 0 ? LEASES : RENTALS).idOf(ref);
        }
    }

    /// @inheritdoc IMarket
    function getBooking(uint256 id) public view returns (Booking memory shown) {
        Held storage booking = _bookings[id];
        if (booking.gpus != 0) shown.rule = _ruleOf(booking);
        (shown.renter, shown.start, shown.end) = (booking.renter, booking.start, booking.end);
        (shown.isOpen, shown.shed, shown.gpus) = (booking.isOpen, _is(booking, SHED), booking.gpus);
        (shown.rate, shown.locked) = (booking.rate, booking.locked);
        (shown.older, shown.newer) = (booking.older, booking.newer);
        (shown.machineId, shown.offerId) = (_listings[booking.listing].machineId, booking.offerId);
        shown.site = _offers[booking.offerId].site;
    }

    function _takeGpus(
        uint256 id,
        Table storage table,
        bytes32 machineId,
        uint256 gpus,
        Admission calldata admission
    ) private {
        uint256 offerId = admission.offerId;
        (uint256 freeGpus, uint256 freeSlots, uint256 ended) = _room(table, admission.gpuCount, offerId);
        if (gpus == 0 || gpus & ~freeGpus != 0) revert GpusNotFree(machineId, freeGpus, gpus);
        uint256 wanted = gpus.count();
        if (wanted > freeSlots) revert CapacityReached(machineId, freeSlots);

        for (uint256 position; (gpus | ended) >> position != 0; ++position) {
            uint256 last = _lastOn(table, position);
            Held storage booking = _bookings[last];
            if (ended.has(position) && _is(booking, IN_TABLE)) {
                _vacate(last, booking, _offers[booking.offerId]);
            }
            unchecked {
                if (gpus.has(position)) table.ids[position / 8] ^= (last ^ id) << (position % 8 * 32);
            }
        }
        _countUse(_offers[offerId], wanted, 0);
    }

    /// @dev A lease that is not ready has no start, and a rental may end before its start.
    function _endBy(uint256 id, Held storage booking, Pledge storage offer, uint256 time) private {
        if (time < booking.end) _reschedule(id, booking, offer, booking.start, time);
        if (_is(booking, IN_TABLE) && block.timestamp >= booking.end) _vacate(id, booking, offer);
    }

    function _reschedule(uint256 id, Held storage booking, Pledge storage offer, uint256 start, uint256 end)
        private
    {
        (booking.start, booking.end) = (uint32(start), SafeCast.toUint32(end));
        emit Rescheduled(offer.site, id, uint40(start), uint40(end));
    }

    function _vacate(uint256 id, Held storage booking, Pledge storage offer) private {
        booking.flags &= ~IN_TABLE;
        _countUse(offer, 0, Gpus.count(booking.gpus));
        emit Vacated(offer.site, id);
    }

    function _countUse(Pledge storage offer, uint256 taken, uint256 freed) private {
        Price memory price = _priceNow(offer);
        price.inUse = uint32(price.inUse + taken - freed);
        offer.price = price;
    }

    /// @dev Locks `added` more for a booking that has no cover, and makes it the newest that the bond covers.
    function _cover(uint256 id, Held storage booking, bytes32 site, Stake storage bond, uint256 added)
        private
    {
        _lock(booking.renter, uint128(added));
        uint256 locked = booking.locked + added;
        _requireFree(site, bond, uint128(locked));
        uint32 older = bond.newestBooking;
        if (older != 0) _bookings[older].newer = uint32(id);
        (booking.locked, booking.older) = (uint56(locked), older);
        (bond.reserved, bond.newestBooking) = (uint72(bond.reserved + locked), uint32(id));
    }

    function _uncover(Held storage booking, Stake storage bond) private {
        (uint32 older, uint32 newer, uint72 locked) = (booking.older, booking.newer, booking.locked);
        (booking.older, booking.newer) = (0, 0);
        if (older != 0) _bookings[older].newer = newer;
        if (newer != 0) _bookings[newer].older = older;
        else bond.newestBooking = older;
        if (locked != 0) bond.reserved -= locked;
    }

    /// @dev An ended booking of this machine makes room at once. One of another machine does once it is vacated.
    /// `ended` is those of the free GPUs that have yet to be vacated.
    function _room(Table storage table, uint256 gpuCount, uint256 offerId)
        private
        view
        returns (uint256 freeGpus, uint256 freeSlots, uint256 ended)
    {
        Pledge storage offer = _offers[offerId];
        uint256 inUse = offer.price.inUse;
        uint256 ids;
        // A booking in the table is counted in `inUse`.
        unchecked {
            for (uint256 position; position < gpuCount; ++position) {
                ids = position % 8 == 0 ? table.ids[position / 8] : ids >> 32;
                if (uint32(ids) != 0 && _is(_bookings[uint32(ids)], IN_TABLE)) {
                    Held storage booking = _bookings[uint32(ids)];
                    // A booking under another offer is an evicted provider's, and so has ended.
                    if (booking.offerId == offerId) {
                        if (block.timestamp < booking.end) continue;
                        --inUse;
                    }
                    ended |= 1 << position;
                }
                freeGpus |= 1 << position;
            }
        }
        freeSlots = Math.min(freeGpus.count(), Math.saturatingSub(offer.policy.capacity, inUse));
    }

    function _lastOn(Table storage table, uint256 position) private view returns (uint256) {
        unchecked {
            return uint32(table.ids[position / 8] >> (position % 8 * 32));
        }
    }

    function _priceNow(Pledge storage offer) private view returns (Price memory price) {
        price = offer.price;
        price.advance(offer.policy, MAX_STEP_BPS, block.timestamp);
    }

    function _callersBooking(uint256 id) private view returns (Held storage booking, Pledge storage offer) {
        booking = _bookings[id];
        // One in the table is open, which spares `begin` a slot.
        if (!(_is(booking, IN_TABLE) || booking.isOpen) || _ruleOf(booking) != msg.sender) {
            revert NotOpen(id);
        }
        offer = _offers[booking.offerId];
    }

    function _speaksFor(Pledge storage offer, address account) private view returns (bool) {
        return account != address(0) && (account == offer.provider || account == _bondOf(offer).agent);
    }

    function _is(Held storage booking, uint8 flag) private view returns (bool) {
        return booking.flags & flag != 0;
    }

    function _bondOf(Pledge storage offer) private view returns (Stake storage) {
        return _bonds[offer.site][offer.provider];
    }

    function _ruleOf(Held storage booking) private view returns (address) {
        return _is(booking, LEASE) ? LEASES : RENTALS;
    }

    function _ref(address rule, uint256 id) private view returns (bytes32) {
        return keccak256(abi.encode(CHAIN_ID, rule, id));
    }

    function _wired(address part, ISettlement settlement) private view returns (address) {
        if (IMarketPart(part).market() != address(this) || IMarketPart(part).ledger() != settlement.ledger())
        {
            revert WrongWiring(part);
        }
        return part;
    }

    function _class(bytes32 site, address provider, string memory model) private pure returns (bytes32) {
        return keccak256(abi.encode(site, provider, model));
    }
}
