// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IAdmissions} from "../../contracts/interfaces/IAdmissions.sol";
import {ILeases} from "../../contracts/interfaces/ILeases.sol";
import {MarketKeys} from "./MarketKeys.sol";

/// @dev Plays renters, providers and agents as they make and extend bookings.
abstract contract MarketBookings is MarketKeys {
    uint256 private _quoteCount;

    function openLease(uint256 seed) external step(seed) {
        Deal memory deal = _wish(_roll(4));
        if (_openLease(deal, _leaseTerm()) && !_oneIn(4)) {
            _reportReady(deals[dealCount], _voice(deal.provider));
        }
    }

    function bookRental(uint256 seed) external step(seed) {
        Deal memory deal = _wish(_roll(4));
        Term memory term = _rentalTerm(deal.provider);
        deal.notice = listings[deal.provider].notice * 1 hours;
        deal.start = _hourOf(block.timestamp) + 1 hours;
        deal.end = deal.start + term.length;
        uint256 most = _prepare(deal, term);
        if (most != 0 && _oneIn(12)) --most;
        bytes memory data = abi.encodeCall(
            rentals.book,
            (
                _machineId(deal.machine),
                uint64(deal.mask),
                uint16(term.length / 1 hours),
                uint64(most),
                uint40(deal.start),
                uint8(deal.notice / 1 hours)
            )
        );
        if (!_tryBooking(deal.renter, address(rentals), data)) return;
        require(_add(deal, term).locked <= most, "M2: a rental locked more than its renter allowed");
    }

    function extend(uint256 seed) external step(seed) {
        _extend(_runningDeal());
    }

    function reportReady(uint256 seed) external step(seed) {
        Deal storage deal = _anyDeal();
        _reportReady(deal, _mostly(_voice(deal.provider)));
    }

    function _extend(Deal storage deal) internal {
        // The model has a bit for each hour.
        if (deal.id == 0 || deal.end > deal.start + 80 hours) return;
        _reopen(deal.machine / 2);
        Term memory term = deal.isLease ? _leaseTerm() : _rentalTerm(deal.provider);
        (uint256 added, uint256 who) = (_prepare(deal, term), _mostly(deal.renter));
        uint256 signer = _mostly(_voice(deal.provider));
        bytes memory data;
        if (deal.isLease) {
            ILeases.Quote memory quote = _quote(deal, term);
            data = abi.encodeCall(leases.extend, (deal.id, quote, _sign(signer + 1, leases.quoteHash(quote))));
        } else {
            data = abi.encodeCall(rentals.extend, (deal.id, uint16(term.length / 1 hours), uint64(added)));
        }
        if (!_tryBooking(who, _ruleOf(deal), data)) return;

        require(who == deal.renter && (!deal.isLease || _speaksFor(deal, signer)), "M10: extend");
        require(
            deal.start != 0 && !_hasEnded(deal) && deal.cancelledAt == 0, "M3: an ended booking was extended"
        );
        (deal.end, deal.locked) = (deal.end + term.length, deal.locked + added);
        _unlist(deal.id);
        _admit(deal, term);
        _note(deal.isLease ? bytes32("leases extended") : bytes32("rentals extended"));
        if (deal.isLease && _oneIn(4)) {
            require(!_try(who, address(leases), data), "M4: a quote worked twice");
        }
    }

    function _openLease(Deal memory wish, Term memory term) internal returns (bool) {
        (wish.isLease, wish.end) = (true, block.timestamp + 10 minutes);
        _prepare(wish, term);
        (ILeases.Quote memory quote, uint256 signer) = (_quote(wish, term), _mostly(_voice(wish.provider)));
        if (_oneIn(16)) quote.issuedAt -= uint40(299 + _roll(2));
        bytes memory data = abi.encodeCall(leases.open, (quote, _sign(signer + 1, leases.quoteHash(quote))));
        if (!_tryBooking(wish.renter, address(leases), data)) return false;

        Deal storage deal = _add(wish, term);
        require(_speaksFor(deal, signer), "M10: a stranger's quote was taken");
        require(block.timestamp < quote.issuedAt + 300, "M10: a stale quote was taken");
        if (signer >= HOLDERS) _note("quotes of an agent");
        if (!_oneIn(12)) return true;
        // With the GPUs and the money free again, only the quote's having been used stands in the way.
        require(_try(deal.renter, address(leases), abi.encodeCall(leases.end, (deal.id))), "M5: end");
        _endBy(deal, block.timestamp);
        _reckon(deal);
        require(!_try(deal.renter, address(leases), data), "M4: a quote worked twice");
        return false;
    }

    function _reportReady(Deal storage deal, uint256 who) internal {
        bool done = _try(who, address(leases), abi.encodeCall(leases.reportReady, (deal.id)));
        bool allowed = deal.open && deal.start == 0 && block.timestamp < deal.end && _speaksFor(deal, who);
        // An evicted provider's lease may have lost its GPUs. If not, it starts and is paid nothing.
        require(done == allowed || (allowed && _hasEnded(deal)), "M10: reportReady");
        if (done) (deal.start, deal.end) = (block.timestamp, block.timestamp + terms[deal.id][0].length);
    }

    /// @dev A lease's price is rounded on its running total, so it may lock a unit more for each of its terms.
    function _checkLocked(Deal storage deal) internal {
        if (!deal.isLease) return;
        uint256 locked = market.getBooking(deal.id).locked;
        require(locked >= deal.locked, "M14: a lease locks less than its meter could prove");
        require(locked <= deal.locked + terms[deal.id].length, "M2: a lease locks too much");
        deal.locked = locked;
    }

    /// @dev One or two GPUs, as a rule, and with no look at whether they are free.
    function _wish(uint256 machine) internal returns (Deal memory deal) {
        _reopen(machine / 2);
        (deal.renter, deal.provider, deal.machine) = (_roll(3), operators[machine / 2], machine);
        deal.mask = _oneIn(4) ? 1 + _roll(15) : 1 << _roll(GPUS);
        for (uint256 i; i < GPUS; ++i) {
            deal.gpus += deal.mask >> i & 1;
        }
    }

    /// @dev Mostly one that is open. It may also be closed, or not exist.
    function _anyDeal() internal returns (Deal storage) {
        return
            deals[openIds.length == 0 || _oneIn(10) ? _roll(dealCount + 1) : openIds[_roll(openIds.length)]];
    }

    /// @dev One that has not ended, if a few tries find one.
    function _runningDeal() internal returns (Deal storage deal) {
        deal = _anyDeal();
        for (uint256 i; i < 4 && deal.end <= block.timestamp; ++i) {
            deal = _anyDeal();
        }
    }

    function _voice(uint256 provider) internal returns (uint256) {
        return stakes[provider].agent != NOBODY && _oneIn(2) ? stakes[provider].agent : provider;
    }

    /// @dev Mostly, the site's operator and its custodian do what they can to let GPUs.
    function _reopen(uint256 site) private {
        if (_oneIn(8)) return;
        uint256 provider = operators[site];
        if (siteKeys[site] != ownKeys[site]) _rotate(site);
        if (stakes[provider].since == 0 || stakes[provider].until != 0) _addBond(site, provider, 1);
        if (listings[provider].offerId == 0) _setOffer(site, provider);
        if (block.timestamp > nextHours[site] + 1 days) _catchUp(site);
        bool vouches = stakes[provider].disownedAt[siteKeys[site]] == NEVER;
        if (_oneIn(vouches ? 3 : 2)) _vouch(site, provider);
    }

    /// @dev The operator bonds no more than it must, so that a slash bites. Rarely it is one unit short.
    function _prepare(Deal memory deal, Term memory term) private returns (uint256 price) {
        price = term.length * term.rate * deal.gpus / 1 hours;
        uint256 held = stakes[deal.provider].amount + (_oneIn(16) ? 1 : 0);
        uint256 needed = price + _reserved(deal.provider) + (deal.isLease && deal.id != 0 ? 1 : 0);
        if (needed > held) _addBond(deal.machine / 2, deal.provider, needed - held);
        _fund(deal.renter, price);
    }

    function _tryBooking(uint256 who, address rule, bytes memory data) private returns (bool done) {
        done = _try(who, rule, data);
        if (done) return true;
        if (refusal == IAdmissions.KeyNotVouched.selector || refusal == IAdmissions.MeterNotVouched.selector)
        {
            _note("bookings refused for a key");
        }
    }

    function _add(Deal memory wish, Term memory term) private returns (Deal storage deal) {
        for (uint256 i; i < openIds.length; ++i) {
            Deal storage other = deals[openIds[i]];
            bool clash = other.machine == wish.machine && other.mask & wish.mask != 0;
            require(!clash || _hasEnded(other), "M3: a GPU was let twice");
        }
        (wish.id, wish.open, wish.bookedAt) = (++dealCount, true, block.timestamp);
        (wish.meter, wish.locked) = (_meterNow(wish.machine), term.length * term.rate * wish.gpus / 1 hours);
        deals[wish.id] = wish;
        _admit(deal = deals[wish.id], term);
        _note("bookings");
    }

    /// @dev What a new booking and an extension must both satisfy.
    function _admit(Deal storage deal, Term memory term) private {
        terms[deal.id].push(term);
        openIds.push(deal.id);
        _checkLocked(deal);
        (Stake storage stake, uint256 site) = (stakes[deal.provider], deal.machine / 2);
        require(deal.provider == operators[site] && stake.until == 0, "M10: a former operator let a GPU");
        require(stake.vouchesFor[deal.meter], "M11: a booking rests on a meter key that nobody vouched for");
        require(
            stake.disownedAt[siteKeys[site]] == NEVER,
            "M11: a booking rests on a custodian key that nobody vouches for"
        );
        require(block.timestamp < nextHours[site] + 25 hours, "M10: a site that is not posting let a GPU");
        require(deal.end <= _signsUntil(deal), "M14: a booking outlasts its meter key");
        require(_reserved(deal.provider) <= stake.amount, "M8: a booking was taken without cover");
    }

    function _leaseTerm() private returns (Term memory term) {
        term.rate = _oneIn(4) ? 1 + _roll(10_000) : _roll(2e6);
        term.length = 1 + _roll(_oneIn(5) ? 3 minutes : _oneIn(2) ? 6 hours : 2 hours);
    }

    function _rentalTerm(uint256 provider) private returns (Term memory term) {
        uint256 epochs = _oneIn(3) ? (_oneIn(16) ? 168 : 23 + _roll(4)) : 1 + _roll(8);
        uint256 listed = listings[provider].rate;
        term.rate = listed * (epochs >= 168 ? 90 : epochs >= 24 ? 95 : 100) / 100;
        (term.length, term.discount) = (epochs * 1 hours, listed - term.rate);
    }

    function _quote(Deal memory deal, Term memory term) private returns (ILeases.Quote memory quote) {
        (quote.renter, quote.machineId) = (accounts[deal.renter], _machineId(deal.machine));
        (quote.gpus, quote.rate, quote.duration) = (uint64(deal.mask), uint64(term.rate), uint32(term.length));
        quote.maxCost = uint64(term.length * term.rate * deal.gpus / 1 hours + 1);
        (quote.issuedAt, quote.salt) = (uint40(block.timestamp), bytes32(++_quoteCount));
    }
}
