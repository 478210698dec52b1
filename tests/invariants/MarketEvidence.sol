// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IChallenges} from "../../contracts/interfaces/IChallenges.sol";
import {Claim, LeaseLine} from "../../contracts/interfaces/Types.sol";
import {MarketCustodians} from "./MarketCustodians.sol";

/// @dev Plays whoever brings records to the chain, as evidence or as a challenge, in good faith or not.
abstract contract MarketEvidence is MarketCustodians {
    /// @dev A few hours in a row, of one booking. They often start after an hour that has no evidence yet.
    function prove(uint256 seed) external step(seed) {
        uint256 id = _anyDeal();
        for (uint256 i; i < 3 && (deals[id].start == 0 || deals[id].start + 1 hours > block.timestamp); ++i) {
            id = _anyDeal();
        }
        Deal storage deal = deals[id];
        uint256 site = deal.machine / 2;
        if (_oneIn(2)) _catchUp(site);
        uint256 hour =
            deal.start == 0 ? nextHours[site] - 1 hours : (deal.start / 1 hours + deal.judged) * 1 hours;
        if (_oneIn(3)) hour = hour + _roll(4) * 1 hours - 1 hours;
        for (uint256 left = 1 + _roll(4); left != 0 && posts[site][hour].postedAt != 0; --left) {
            _prove(id, hour, _oneIn(8) ? _roll(2) : deal.machine % 2);
            hour += 1 hours;
        }
    }

    function challengeHonest(uint256 seed) external step(seed) {
        uint256 hour = _pick(HONEST, restartedHours);
        if (hour == 0) return;
        for (uint256 kind; kind < 3; ++kind) {
            (bool done,) = _challenge(HONEST, hour, kind, _roll(HOLDERS));
            require(!done, "M6: an honest custodian was slashed");
        }
        _note(
            entries[HONEST][hour][1].prevHash == 0 && hour != FIRST_HOUR
                ? bytes32("excused restarts challenged")
                : bytes32("honest hours challenged")
        );
    }

    function challengeCheat(uint256 seed) external step(seed) {
        uint256 hour = _pick(CHEAT, faultyHours);
        if (hour == 0) return;
        Post storage posted = posts[CHEAT][hour];
        if (!posted.slashed && _oneIn(2)) _fillBond();
        Stake storage stake = stakes[CHEAT];
        for (uint256 kind; kind < 3; ++kind) {
            bool liable = !posted.slashed && block.timestamp <= posted.postedAt + 7 days
                && stake.amount + stake.leaving != 0 && posted.postedAt >= stake.since
                && (stake.until == 0 || posted.postedAt <= stake.until);
            uint256 who = _roll(HOLDERS);
            (bool done, bool shown) = _challenge(CHEAT, hour, kind, who);
            require(done == (liable && shown), "M9: a challenge had the wrong outcome");
            if (!done) continue;
            posted.slashed = true;
            if (_isVoid(CHEAT, hour)) _note("slashes of a void hour");
            _takeSlash(CHEAT, who);
        }
    }

    function shed(uint256 seed) external step(seed) {
        uint256 site = _oneIn(4) ? HONEST : CHEAT;
        require(
            _try(_roll(ACCOUNTS), address(market), abi.encodeCall(market.shed, (_siteId(site)))), "M8: shed"
        );
        _takeShedding(site);
    }

    function _prove(uint256 id, uint256 hour, uint256 index) private {
        Deal storage deal = deals[id];
        uint256 site = deal.machine / 2;
        Entry storage entry = entries[site][hour][index];
        Claim memory claim = Claim(
            _record(site, hour, index),
            _sign(posts[site][hour].key, entry.hash),
            uint32(index),
            _proof(site, hour, index)
        );
        LeaseLine[] memory lines = entry.lines;
        bool forged = lines.length != 0 && _oneIn(8);
        if (forged) lines = _forge(claim, lines);

        bool done = _try(_roll(ACCOUNTS), _ruleOf(deal), abi.encodeCall(leases.prove, (id, claim, lines)));
        if (!_isBooked(deal, hour) || forged || entry.wrongGross || entry.machine != deal.machine) {
            return require(!done, "M2: bad evidence was taken");
        }
        if (deal.proved & _bit(deal, hour) != 0) {
            _note("replays refused");
            return require(!done, "M4: an hour was proved twice");
        }
        if (_isOverdue(hour) || _isVoid(site, hour)) {
            _note(_isOverdue(hour) ? bytes32("late evidence refused") : bytes32("void evidence refused"));
            return require(!done, "M2: late or void evidence was taken");
        }
        require(done, "M5: good evidence was refused");

        uint256 paid = deal.paid;
        _takeLine(deal, hour, _lineOf(id, lines));
        _reckon(id);
        if (deal.paid == paid) return;
        if (paused || frozen == deal.provider) _note("payments past a blocked token");
        if (deal.shed) _note("payments after shedding");
    }

    /// @dev Hides every line behind one that matches the record, or adds a minute to one.
    function _forge(Claim memory claim, LeaseLine[] memory lines)
        private
        returns (LeaseLine[] memory forged)
    {
        if (lines.length > 1 && _oneIn(2)) {
            forged = new LeaseLine[](1);
            forged[0] =
                LeaseLine(claim.record.tenantRef, claim.record.gpuSeconds, claim.record.rateUsdcPerGpuHour);
            return forged;
        }
        lines[0].gpuSeconds += 60;
        if (_oneIn(2)) claim.record.gpuSeconds += 60;
        return lines;
    }

    /// @return done Whether it slashed.
    /// @return shown Whether the leaves that were sent show a fault of that kind.
    function _challenge(uint256 site, uint256 hour, uint256 kind, uint256 who)
        private
        returns (bool done, bool shown)
    {
        // Faults and restarts are in the second leaf.
        IChallenges.Leaf memory leaf = _leaf(site, hour, _oneIn(5) ? 0 : 1);
        bool forged = _oneIn(8);
        if (forged) leaf.record.samples = 61;

        bytes memory data;
        if (kind == 0) {
            data = abi.encodeCall(challenges.challengeRecord, (_siteId(site), uint64(hour), leaf));
            shown = entries[site][hour][leaf.index].wrongGross;
        } else {
            (data, shown) = kind == 1 ? _asDuplicate(site, hour, leaf) : _asBrokenChain(site, hour, leaf);
        }
        return (_try(who, address(challenges), data), shown && !forged);
    }

    function _asDuplicate(uint256 site, uint256 hour, IChallenges.Leaf memory leaf)
        private
        returns (bytes memory data, bool shown)
    {
        IChallenges.Leaf memory other = _leaf(site, hour, _oneIn(4) ? leaf.index : 1 - leaf.index);
        data = abi.encodeCall(challenges.challengeDuplicate, (_siteId(site), uint64(hour), leaf, other));
        shown = other.index != leaf.index && entries[site][hour][0].machine == entries[site][hour][1].machine;
    }

    function _asBrokenChain(uint256 site, uint256 hour, IChallenges.Leaf memory leaf)
        private
        returns (bytes memory data, bool shown)
    {
        IChallenges.Leaf memory other = _leaf(site, hour - 1 hours, _oneIn(4) ? 1 - leaf.index : leaf.index);
        data = abi.encodeCall(challenges.challengeChain, (_siteId(site), uint64(hour), leaf, other));
        Entry storage previous = entries[site][hour - 1 hours][other.index];
        shown = hour != FIRST_HOUR && previous.machine == entries[site][hour][leaf.index].machine
            && previous.hash != leaf.record.prevHash && !_isVoid(site, hour) && !_isExcused(site, hour);
    }

    /// @dev Reserves the cheat's free bond, so that a slash has to shed. Rarely, more follow it than one
    /// call can shed.
    function _fillBond() private {
        Deal memory deal = _wish(2 + _roll(2));
        (deal.duration, deal.rate) = (1 hours, _min(_freeBond(CHEAT), 50e6) / deal.gpus);
        if (_openLease(deal, _voice(CHEAT))) _reportReady(dealCount, _voice(CHEAT));
        if (!_oneIn(12)) return;
        deal = _wish(deal.machine ^ 1);
        (deal.duration, deal.rate) = (1, 1 hours);
        for (uint256 i; i < 24; ++i) {
            if (!_openLease(deal, _voice(CHEAT))) continue;
            _reportReady(dealCount, _voice(CHEAT));
            _warp(block.timestamp + 1);
        }
    }

    /// @dev One of the last of `likely`, or a recent hour. Zero if nothing is posted.
    function _pick(uint256 site, uint256[] storage likely) private returns (uint256) {
        if (likely.length != 0 && !_oneIn(4)) {
            return likely[likely.length - 1 - _roll(_min(3, likely.length))];
        }
        uint256 count = (nextHours[site] - FIRST_HOUR) / 1 hours;
        return count == 0 ? 0 : nextHours[site] - (1 + _roll(_min(count, 12))) * 1 hours;
    }

    function _leaf(uint256 site, uint256 hour, uint256 index) private view returns (IChallenges.Leaf memory) {
        return IChallenges.Leaf(_record(site, hour, index), uint32(index), _proof(site, hour, index));
    }

    function _isBooked(Deal storage deal, uint256 hour) private view returns (bool) {
        (uint256 length,) = _part(deal, hour);
        return deal.open && (deal.isLease ? length != 0 : length == 1 hours);
    }

    function _lineOf(uint256 id, LeaseLine[] memory lines) private view returns (uint256 gpuSeconds) {
        for (uint256 i; i < lines.length; ++i) {
            if (lines[i].tenantRef == _ref(id)) return lines[i].gpuSeconds;
        }
    }
}
