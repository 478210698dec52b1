// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILeases} from "../../contracts/interfaces/ILeases.sol";
import {MarketPrices} from "./MarketPrices.sol";

/// @dev Plays renters, providers and agents as they make and end bookings, and the keeper who times them out.
abstract contract MarketBookings is MarketPrices {
    function openLease(uint256 seed) external step(seed) {
        Deal memory deal = _wish(_roll(4));
        deal.rate = _oneIn(4) ? 1 + _roll(10_000) : _roll(2e6);
        deal.duration = 1 + _roll(_oneIn(4) ? 3 minutes : _oneIn(3) ? 6 hours : 2 hours);
        if (_openLease(deal, _mostly(_voice(deal.machine / 2))) && !_oneIn(3)) {
            _reportReady(dealCount, _voice(deal.machine / 2));
        }
    }

    function bookRental(uint256 seed) external step(seed) {
        Deal memory deal = _wish(_roll(4));
        uint256 epochs = _oneIn(12) ? 24 + _roll(24) : 1 + _roll(6);
        deal.rate = listings[deal.machine / 2].rate * (epochs >= 24 ? 95 : 100) / 100;
        deal.escrow = deal.rate * deal.gpus * epochs;
        deal.start = (block.timestamp / 1 hours + 1) * 1 hours;
        deal.end = deal.start + epochs * 1 hours;
        _prepare(deal);
        uint64 most = uint64(deal.escrow - (_oneIn(10) ? 1 : 0));
        bytes memory data = abi.encodeCall(
            rentals.book,
            (_machineId(deal.machine), uint64(deal.mask), uint16(epochs), most, uint40(deal.start))
        );
        if (!_try(deal.renter, address(rentals), data)) return;
        require(most == deal.escrow, "M2: a rental locked more than its renter allowed");
        _booked(deal);
    }

    function reportReady(uint256 seed) external step(seed) {
        uint256 id = _anyDeal();
        _reportReady(id, _mostly(_voice(deals[id].machine / 2)));
    }

    function endLease(uint256 seed) external step(seed) {
        uint256 id = _anyDeal();
        _end(id, _mostly(_oneIn(2) ? deals[id].renter : _voice(deals[id].machine / 2)));
    }

    /// @dev The keeper looks at one booking, or sweeps those that have ended.
    function settle(uint256 seed) external step(seed) {
        uint256 who = _roll(ACCOUNTS);
        if (_oneIn(2)) return _settle(_anyDeal(), who);
        for (uint256 i = openIds.length; i != 0; --i) {
            if (deals[openIds[i - 1]].end <= block.timestamp) _settle(openIds[i - 1], who);
        }
    }

    function vacate(uint256 seed) external step(seed) {
        uint256 id = _anyDeal();
        bool done = _try(_roll(ACCOUNTS), address(market), abi.encodeCall(market.vacate, (id)));
        require(done == (block.timestamp >= deals[id].end), "M3: vacate");
    }

    /// @dev An account calls what only the rules and the Challenges may.
    function poseAsRule(uint256 seed) external step(seed) {
        (uint256 id, uint256 who) = (_anyDeal(), _roll(ACCOUNTS));
        require(
            !_try(who, address(market), abi.encodeCall(market.unlock, (id, 1, 0, 0)))
                && !_try(who, address(market), abi.encodeCall(market.close, (id)))
                && !_try(who, address(market), abi.encodeCall(market.reschedule, (id, 1, 2)))
                && !_try(
                    who,
                    address(market),
                    abi.encodeCall(market.slash, (_siteId(HONEST), block.timestamp, accounts[who]))
                ),
            "M10: an account acted as a part of the market"
        );
    }

    function _openLease(Deal memory deal, uint256 signer) internal returns (bool done) {
        (deal.isLease, deal.end) = (true, block.timestamp + 10 minutes);
        deal.escrow = deal.duration * deal.gpus * deal.rate / 1 hours;
        _prepare(deal);
        ILeases.Quote memory quote;
        (quote.renter, quote.machineId) = (accounts[deal.renter], _machineId(deal.machine));
        (quote.gpus, quote.rate, quote.duration) =
        (uint64(deal.mask), uint64(deal.rate), uint32(deal.duration));
        (quote.maxCost, quote.salt) = (uint64(deal.escrow), bytes32(dealCount));
        quote.issuedAt = uint40(block.timestamp - (_oneIn(16) ? 299 + _roll(2) : 0));
        bytes memory data = abi.encodeCall(leases.open, (quote, _sign(signer + 1, leases.quoteHash(quote))));
        if (!_try(deal.renter, address(leases), data)) return false;

        uint256 id = _booked(deal);
        require(_speaksFor(deals[id], signer), "M10: a stranger's quote was taken");
        require(block.timestamp < quote.issuedAt + 300, "M10: a stale quote was taken");
        if (signer >= HOLDERS) _note("quotes of an agent");
        if (!_oneIn(12)) return true;
        // With the GPUs and the money free again, only the quote's having been used stands in the way.
        _end(id, deal.renter);
        require(!_try(deal.renter, address(leases), data), "M4: a quote worked twice");
    }

    function _reportReady(uint256 id, uint256 who) internal {
        Deal storage deal = deals[id];
        bool done = _try(who, address(leases), abi.encodeCall(leases.reportReady, (id)));
        bool waiting = deal.open && deal.start == 0 && block.timestamp < deal.end;
        require(done == (waiting && _speaksFor(deal, who)), "M10: reportReady");
        if (done) (deal.start, deal.end) = (block.timestamp, block.timestamp + deal.duration);
    }

    function _end(uint256 id, uint256 who) internal {
        Deal storage deal = deals[id];
        bool done = _try(who, address(leases), abi.encodeCall(leases.end, (id)));
        require(
            done == (deal.open && deal.isLease && (who == deal.renter || _speaksFor(deal, who))), "M10: end"
        );
        if (!done) return;
        deal.end = _min(deal.end, block.timestamp);
        _reckon(id);
    }

    function _settle(uint256 id, uint256 who) internal {
        Deal storage deal = deals[id];
        bool done = _try(who, _ruleOf(deal), abi.encodeCall(leases.settle, (id)));
        require(done == (deal.open && (deal.start != 0 || block.timestamp >= deal.end)), "M5: settle");
        if (done) _reckon(id);
    }

    /// @dev One or two GPUs, as a rule, and with no look at whether they are free.
    function _wish(uint256 machine) internal returns (Deal memory deal) {
        _reopen(machine / 2);
        (deal.renter, deal.machine) = (_roll(3), machine);
        deal.mask = _oneIn(4) ? 1 + _roll(15) : 1 << _roll(GPUS);
        for (uint256 i; i < GPUS; ++i) {
            deal.gpus += deal.mask >> i & 1;
        }
    }

    /// @dev Mostly one that is open. It may also be closed, or not exist.
    function _anyDeal() internal returns (uint256) {
        return openIds.length == 0 || _oneIn(10) ? _roll(dealCount + 2) : openIds[_roll(openIds.length)];
    }

    function _voice(uint256 site) internal returns (uint256) {
        return stakes[site].agent != NOBODY && _oneIn(2) ? stakes[site].agent : stakes[site].provider;
    }

    function _ruleOf(Deal storage deal) internal view returns (address) {
        return deal.isLease ? address(leases) : address(rentals);
    }

    /// @dev After an eviction, the site's operator does what it can to let GPUs.
    function _reopen(uint256 site) private {
        if (stakes[site].until != 0 && !_oneIn(4)) {
            _collect(site, operators[site]);
            _addBond(site, operators[site], 1);
        }
        if (listings[site].provider == stakes[site].provider) return;
        _setAgent(site, stakes[site].provider, HOLDERS);
        require(
            !market.speaksFor(listings[site].offerId, accounts[HOLDERS]),
            "M10: an agent speaks for a former provider"
        );
        _setOffer(site, stakes[site].provider);
    }

    function _booked(Deal memory deal) private returns (uint256) {
        Stake storage stake = stakes[deal.machine / 2];
        require(
            stake.provider == operators[deal.machine / 2] && stake.until == 0,
            "M10: a former operator let a GPU"
        );
        _note("bookings");
        return _add(deal);
    }

    /// @dev The operator bonds no more than it must, so that a slash bites. Rarely it is one unit short.
    function _prepare(Deal memory deal) private {
        uint256 site = deal.machine / 2;
        uint256 held = stakes[site].amount + (_oneIn(16) ? 1 : 0);
        uint256 needed = deal.escrow + _reserved(site);
        if (needed > held) _addBond(site, operators[site], needed - held);
        _fund(deal.renter, deal.escrow);
    }
}
