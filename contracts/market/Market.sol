// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IMarketPart} from "../interfaces/IMarketPart.sol";
import {IRegistry} from "../interfaces/IRegistry.sol";
import {ISettlement} from "../interfaces/ISettlement.sol";
import {Gpus} from "../libraries/Gpus.sol";
import {BPS, MAX_GPUS, MAX_RATE} from "../libraries/Limits.sol";
import {Pricing} from "../libraries/Pricing.sol";
import {Bonds} from "./Bonds.sol";
import {Vault} from "./Vault.sol";

/// @title Sledger's market
/// @notice See `IMarket`. It has no owner and cannot be upgraded.
contract Market is IMarket, Bonds {
    using Gpus for uint64;
    using Pricing for Policy;
    using Pricing for Price;

    uint256 private constant MOST_SHED = 16;

    ISettlement private immutable SETTLEMENT;
    address private immutable LEASES;
    address private immutable RENTALS;
    address private immutable CHALLENGES;
    uint16 private immutable MAX_STEP_BPS;

    /// @inheritdoc IMarket
    uint32 public offerCount;
    /// @inheritdoc IMarket
    uint64 public bookingCount;
    /// @inheritdoc IMarket
    mapping(bytes32 ref => uint256 id) public idOf;

    mapping(uint256 offerId => Offer) private _offers;
    mapping(bytes32 class => uint32 offerId) private _offerIds;
    mapping(uint256 id => Booking) private _bookings;
    mapping(bytes32 machineId => uint64[MAX_GPUS] ids) private _table;

    /// @dev The three parts are deployed first, with the address that this contract will have.
    constructor(
        ISettlement settlement,
        address leases,
        address rentals,
        address challenges,
        Terms memory terms_
    ) Vault(settlement.token()) Bonds(ILedger(settlement.ledger()).registry(), terms_) {
        if (terms_.maxStepBps > BPS) revert InvalidTerms();
        SETTLEMENT = settlement;
        LEASES = _wired(leases, settlement);
        RENTALS = _wired(rentals, settlement);
        CHALLENGES = _wired(challenges, settlement);
        MAX_STEP_BPS = terms_.maxStepBps;
    }

    /// @inheritdoc IMarket
    function setOffer(bytes32 site, string calldata model, uint64 rate, Policy calldata policy)
        external
        returns (uint32 offerId)
    {
        _ownBond(site);
        Policy memory wanted = policy;
        if (!wanted.isValid()) revert InvalidPolicy();
        bytes32 class = _class(site, msg.sender, model);
        offerId = _offerIds[class];
        if (offerId == 0) {
            offerId = _offerIds[class] = ++offerCount;
            Offer storage added = _offers[offerId];
            (added.site, added.provider, added.model) = (site, msg.sender, model);
        }

        Offer storage offer = _offers[offerId];
        Price memory price = _priceNow(offer);
        // The signal rests while the rate cannot move, and so starts from where the rate would rest.
        if (offer.policy.floor == offer.policy.ceiling) price.signal = wanted.target();
        price.rate = wanted.bounded(rate == 0 ? price.rate : rate);
        (offer.policy, offer.price) = (wanted, price);
        emit OfferSet(site, offerId, model, price.rate, wanted);
    }

    /// @inheritdoc IMarket
    function vacate(uint256 id) external {
        Booking storage booking = _bookings[id];
        if (block.timestamp < booking.end) revert NotOver(id, booking.end);
        _vacate(id, booking);
    }

    /// @inheritdoc IMarket
    function open(Request calldata request) external returns (uint256 id) {
        if (msg.sender != LEASES && msg.sender != RENTALS) revert NotMarketContract(msg.sender);
        if (request.rate == 0 || request.rate > MAX_RATE) revert InvalidRate(request.rate);
        id = ++bookingCount;
        uint32 offerId = _takeGpus(uint64(id), request);
        bytes32 site = _offers[offerId].site;
        _lock(request.renter, request.locked);
        _reserve(site, request.locked);

        uint64 older = _bonds[site].newestBooking;
        if (older != 0) _bookings[older].newer = uint64(id);
        _bonds[site].newestBooking = uint64(id);
        _bookings[id] = Booking({
            renter: request.renter,
            start: request.start,
            end: request.end,
            isOpen: true,
            shed: false,
            site: site,
            machineId: request.machineId,
            rule: msg.sender,
            gpus: request.gpus,
            offerId: offerId,
            rate: request.rate,
            locked: request.locked,
            older: older,
            newer: 0
        });
        bytes32 ref = _ref(msg.sender, id);
        idOf[ref] = id;
        emit Booked(site, id, msg.sender, ref, request);
    }

    /// @inheritdoc IMarket
    function reschedule(uint256 id, uint40 start, uint40 end) external {
        Booking storage booking = _callersBooking(id);
        // Its GPUs may be another's by now.
        if (block.timestamp >= booking.end) revert NotOpen(id);
        (booking.start, booking.end) = (start, end);
        emit Rescheduled(booking.site, id, start, end);
    }

    /// @inheritdoc IMarket
    function unlock(uint256 id, uint64 paid, uint64 fee, uint64 released) external {
        Booking storage booking = _callersBooking(id);
        _move(id, booking, paid, fee, released);
        if (block.timestamp >= booking.end) _vacate(id, booking);
    }

    /// @inheritdoc IMarket
    function close(uint256 id) external {
        Booking storage booking = _callersBooking(id);
        _move(id, booking, 0, 0, booking.locked);
        if (!booking.shed) _uncover(booking);
        _endNow(id, booking);
        booking.isOpen = false;
        emit BookingClosed(booking.site, id);
    }

    /// @inheritdoc IMarket
    function slash(bytes32 site, uint256 postedAt, address challenger) external {
        if (msg.sender != CHALLENGES) revert NotMarketContract(msg.sender);
        _slash(site, postedAt, challenger);
        shed(site);
    }

    /// @inheritdoc IMarket
    function holdersOf(bytes32 machineId) external view returns (uint256 time, Holder[] memory holders) {
        holders = new Holder[](REGISTRY.getMachine(machineId).gpus);
        for (uint256 position; position < holders.length; ++position) {
            uint256 id = _table[machineId][position];
            Booking storage booking = _bookings[id];
            if (booking.start != 0) {
                holders[position] = Holder(_ref(booking.rule, id), booking.start, booking.end);
            }
        }
        return (block.timestamp, holders);
    }

    /// @inheritdoc IMarket
    function ratesOf(bytes32[] calldata refs) external view returns (uint64[] memory rates) {
        rates = new uint64[](refs.length);
        for (uint256 i; i < refs.length; ++i) {
            rates[i] = _bookings[idOf[refs[i]]].rate;
        }
    }

    /// @inheritdoc IMarket
    function speaksFor(uint32 offerId, address account) external view returns (bool) {
        Offer storage offer = _offers[offerId];
        Bond storage bond = _bonds[offer.site];
        if (account == address(0)) return false;
        return account == offer.provider || (account == bond.agent && bond.provider == offer.provider);
    }

    /// @inheritdoc IMarket
    function getOffer(uint32 offerId) external view returns (Offer memory offer) {
        offer = _offers[offerId];
        offer.price = _priceNow(_offers[offerId]);
    }

    /// @inheritdoc IMarket
    function getBooking(uint256 id) external view returns (Booking memory) {
        return _bookings[id];
    }

    /// @inheritdoc IMarket
    function getBookings(uint256[] calldata ids) external view returns (Booking[] memory bookings) {
        bookings = new Booking[](ids.length);
        for (uint256 i; i < ids.length; ++i) {
            bookings[i] = _bookings[ids[i]];
        }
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
    function shed(bytes32 site) public {
        Bond storage bond = _bonds[site];
        for (uint256 i; i < MOST_SHED && bond.reserved > bond.amount; ++i) {
            uint256 id = bond.newestBooking;
            Booking storage booking = _bookings[id];
            booking.shed = true;
            _uncover(booking);
            _endNow(id, booking);
            emit Shed(site, id);
        }
    }

    /// @inheritdoc IMarket
    function availability(bytes32 machineId, uint40 until)
        external
        view
        returns (uint32 offerId, uint64 freeGpus, uint32 freeSlots)
    {
        uint256 gpuCount;
        (offerId, gpuCount) = _offerOf(machineId, until);
        (freeGpus, freeSlots) = _room(machineId, gpuCount, offerId);
    }

    function _takeGpus(uint64 id, Request calldata request) private returns (uint32) {
        (bytes32 machineId, uint64 gpus) = (request.machineId, request.gpus);
        (uint32 offerId, uint256 gpuCount) = _offerOf(machineId, request.end);
        (uint64 freeGpus, uint32 freeSlots) = _room(machineId, gpuCount, offerId);
        if (gpus == 0 || gpus & ~freeGpus != 0) revert GpusNotFree(machineId, freeGpus, gpus);
        if (gpus.count() > freeSlots) revert CapacityReached(machineId, freeSlots);

        uint64[MAX_GPUS] storage holders = _table[machineId];
        for (uint256 position; position < gpuCount; ++position) {
            uint256 ended = freeGpus.has(position) ? holders[position] : 0;
            if (ended != 0) _vacate(ended, _bookings[ended]);
            if (gpus.has(position)) holders[position] = id;
        }
        _countUse(_offers[offerId], gpus.count(), 0);
        return offerId;
    }

    function _endNow(uint256 id, Booking storage booking) private {
        if (block.timestamp < booking.end) {
            booking.end = uint40(block.timestamp);
            emit Rescheduled(booking.site, id, booking.start, booking.end);
        }
        _vacate(id, booking);
    }

    /// @dev A booking has all of its GPUs in the table, or none.
    function _vacate(uint256 id, Booking storage booking) private {
        uint64[MAX_GPUS] storage holders = _table[booking.machineId];
        uint64 gpus = booking.gpus;
        if (gpus == 0 || holders[Math.log2(gpus)] != id) return;
        for (uint256 position; gpus >> position != 0; ++position) {
            if (gpus.has(position)) holders[position] = 0;
        }
        _countUse(_offers[booking.offerId], 0, gpus.count());
        emit Vacated(booking.site, id);
    }

    function _countUse(Offer storage offer, uint32 taken, uint32 freed) private {
        Price memory price = _priceNow(offer);
        price.inUse = price.inUse + taken - freed;
        offer.price = price;
    }

    function _move(uint256 id, Booking storage booking, uint64 paid, uint64 fee, uint64 released) private {
        uint64 total = paid + fee + released;
        if (total == 0) return;
        booking.locked -= total;
        if (!booking.shed) _bonds[booking.site].reserved -= total;
        address renter = booking.renter;
        _unlock(renter, _offers[booking.offerId].provider, paid);
        _unlock(renter, TREASURY, fee);
        _unlock(renter, renter, released);
        emit Unlocked(booking.site, id, paid, fee, released);
    }

    function _uncover(Booking storage booking) private {
        Bond storage bond = _bonds[booking.site];
        (uint64 older, uint64 newer) = (booking.older, booking.newer);
        if (older != 0) _bookings[older].newer = newer;
        if (newer != 0) _bookings[newer].older = older;
        else bond.newestBooking = older;
        (booking.older, booking.newer) = (0, 0);
        bond.reserved -= booking.locked;
    }

    function _offerOf(bytes32 machineId, uint256 until)
        private
        view
        returns (uint32 offerId, uint256 gpuCount)
    {
        IRegistry.Machine memory machine = REGISTRY.getMachine(machineId);
        IRegistry.Site memory site = REGISTRY.getSite(machine.site);
        if (SETTLEMENT.firstDayOf(machine.site) != 0) revert SiteInvoiced(machine.site);
        offerId = _offerIds[_class(machine.site, site.operator, machine.model)];
        Bond storage bond = _bonds[machine.site];
        if (offerId == 0 || bond.provider != site.operator || bond.until != 0) revert NotOffered(machineId);
        if (site.key == address(0) || site.suspended) revert SiteNotPosting(machine.site);
        if (
            machine.status != IRegistry.Status.InService || block.timestamp < machine.firstHour
                || until > uint256(machine.lastHour) + 1 hours
        ) revert NotInService(machineId);
        return (offerId, machine.gpus);
    }

    /// @dev An ended booking of this machine makes room at once. One of another machine does once it is vacated.
    function _room(bytes32 machineId, uint256 gpuCount, uint32 offerId)
        private
        view
        returns (uint64 freeGpus, uint32 freeSlots)
    {
        Offer storage offer = _offers[offerId];
        uint256 inUse = offer.price.inUse;
        for (uint256 position; position < gpuCount; ++position) {
            uint256 id = _table[machineId][position];
            if (id != 0) {
                if (block.timestamp < _bookings[id].end) continue;
                --inUse;
            }
            freeGpus |= uint64(1) << uint8(position);
        }
        freeSlots = uint32(Math.min(freeGpus.count(), Math.saturatingSub(offer.policy.capacity, inUse)));
    }

    function _priceNow(Offer storage offer) private view returns (Price memory price) {
        price = offer.price;
        price.advance(offer.policy, MAX_STEP_BPS, block.timestamp);
    }

    function _callersBooking(uint256 id) private view returns (Booking storage booking) {
        booking = _bookings[id];
        if (!booking.isOpen || booking.rule != msg.sender) revert NotOpen(id);
    }

    function _ref(address rule, uint256 id) private view returns (bytes32) {
        return keccak256(abi.encode(block.chainid, rule, id));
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
