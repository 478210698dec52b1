// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IChallenges} from "../../contracts/interfaces/IChallenges.sol";
import {MarketEvidence} from "./MarketEvidence.sol";

/// @dev Plays whoever challenges a posted hour, in good faith or not.
abstract contract MarketChallenges is MarketEvidence {
    /// @dev One of the last odd hours, or the latest of all.
    function challenge(uint256 seed) external step(seed) {
        uint256 site = _oneIn(4) ? HONEST : CHEAT;
        uint256[] storage odd = oddHours[site];
        if (_oneIn(2)) _catchUp(site);
        bool latest = odd.length == 0 || _oneIn(4);
        uint256 hour = latest ? nextHours[site] - 1 hours : odd[odd.length - 1 - _roll(_min(6, odd.length))];
        Post storage posted = posts[site][hour];
        bool maySlash = site == CHEAT && !latest && _answerFor(site, posted) == operators[site];
        if (maySlash && !_isSlashedThatDay(stakes[operators[site]], posted)) _fillBond();
        _challenge(site, hour);
    }

    /// @dev Governance suspends the site's key, names its own, posts a faulty backlog and challenges it.
    function takeOver(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        registry.suspendKey(_siteId(site));
        _listKey(site);
        _catchUp(site);
        _challenge(site, nextHours[site] - 1 hours);
    }

    function shed(uint256 seed) external step(seed) {
        uint256 provider = _anyProvider();
        bytes memory data = abi.encodeCall(market.shed, (_siteId(_siteOf(provider)), accounts[provider]));
        require(_try(_roll(ACCOUNTS), address(market), data), "M8: shed");
        _takeShedding(provider);
    }

    /// @dev Tries all three kinds of challenge.
    function _challenge(uint256 site, uint256 hour) private {
        Post storage posted = posts[site][hour];
        if (posted.postedAt == 0) return;
        if (site == HONEST && !posted.byGovernance) {
            _note("honest hours challenged");
            bool follows = entries[site][hour - 1 hours].length != 0;
            if (follows && _mayRestart(site, hour)) _note("excused restarts challenged");
        }
        for (uint256 kind; kind < 3; ++kind) {
            (bytes memory data, bool shown) = _evidence(site, hour, kind);
            uint256 who = posted.byGovernance ? GOVERNANCE : _roll(HOLDERS);
            if (data.length != 0) _follow(site, hour, who, _try(who, address(challenges), data), shown);
        }
    }

    function _follow(uint256 site, uint256 hour, uint256 who, bool done, bool shown) private {
        Post storage posted = posts[site][hour];
        uint256 provider = _answerFor(site, posted);
        Stake storage stake = stakes[provider];
        require(!done || !posted.byGovernance, "M11: governance's own key cost a bond");
        require(!done || provider != NOBODY, "M11: a key that nobody vouched for cost a bond");
        require(!done || site != HONEST, "M6: an honest custodian was slashed");
        bool sameDay = _isSlashedThatDay(stake, posted);
        require(!done || !sameDay, "M12: a bond was slashed twice for a day of posting");

        shown = shown && !posted.slashed && block.timestamp <= posted.postedAt + 7 days;
        require(
            done == (shown && !sameDay && stake.amount + stake.leaving != 0),
            "M9: a challenge had the wrong outcome"
        );
        if (shown && sameDay) _note("second faults in a day");
        if (shown && posted.byGovernance) _note("faults of governance's key");
        if (shown && provider == NOBODY && stakes[operators[site]].vouchedAt[posted.key] != 0) {
            if (stakes[operators[site]].disownedAt[posted.key] != NEVER) _note("faults of a disowned key");
        }
        if (!done) return;
        posted.slashed = true;
        stake.slashedPosts.push(posted.postedAt);
        if (_isVoid(site, hour)) _note("slashes of a void hour");
        _takeSlash(provider, who);
    }

    /// @return data The call, or nothing if the hour before has no tree.
    /// @return shown Whether the leaves in it show a fault of that kind.
    function _evidence(uint256 site, uint256 hour, uint256 kind)
        private
        returns (bytes memory data, bool shown)
    {
        Entry[] storage here = entries[site][hour];
        IChallenges.Leaf memory leaf = _leaf(site, hour, _oneIn(5) ? 0 : here.length - 1);
        bool forged = _oneIn(8);
        if (forged) leaf.record.samples = 61;

        if (kind == 0) {
            data = abi.encodeCall(challenges.challengeRecord, (_siteId(site), uint64(hour), leaf));
            shown = here[leaf.index].wrongGross;
        } else if (kind == 1) {
            IChallenges.Leaf memory other = _leaf(site, hour, _oneIn(4) ? leaf.index : 0);
            data = abi.encodeCall(challenges.challengeDuplicate, (_siteId(site), uint64(hour), leaf, other));
            shown = other.index != leaf.index && here[0].machine == here[1].machine;
        } else if (entries[site][hour - 1 hours].length != 0) {
            (data, shown) = _asBrokenChain(site, hour, leaf);
        }
        shown = shown && !forged;
    }

    function _asBrokenChain(uint256 site, uint256 hour, IChallenges.Leaf memory leaf)
        private
        returns (bytes memory data, bool shown)
    {
        Entry[] storage before = entries[site][hour - 1 hours];
        IChallenges.Leaf memory other =
            _leaf(site, hour - 1 hours, _oneIn(4) ? before.length - 1 : leaf.index);
        data = abi.encodeCall(challenges.challengeChain, (_siteId(site), uint64(hour), leaf, other));
        shown = before[other.index].machine == entries[site][hour][leaf.index].machine
            && before[other.index].hash != leaf.record.prevHash && !_isVoid(site, hour)
            && !_mayRestart(site, hour)
            && _answerFor(site, posts[site][hour]) == _answerFor(site, posts[site][hour - 1 hours]);
    }

    /// @dev Reserves the cheat's free bond, so that a slash has to shed. An extension puts an older booking
    /// first in line. Rarely, more follow than one call can shed.
    function _fillBond() private {
        Deal memory deal = _wish(2 + _roll(2));
        Term memory term = Term(1 hours, _min(_freeBond(deal.provider), 50e6) / deal.gpus, 0);
        if (_openLease(deal, term)) _reportReady(deals[dealCount], deal.provider);
        if (_oneIn(2)) _extend(_runningDeal());
        if (!_oneIn(16)) return;
        deal = _wish(deal.machine ^ 1);
        for (uint256 i; i < 28; ++i) {
            if (!_openLease(deal, Term(1, 1 hours, 0))) continue;
            _reportReady(deals[dealCount], deal.provider);
            _warp(block.timestamp + 1);
        }
    }

    function _isSlashedThatDay(Stake storage stake, Post storage posted) private view returns (bool) {
        for (uint256 i; i < stake.slashedPosts.length; ++i) {
            uint256 other = stake.slashedPosts[i];
            if (_max(other, posted.postedAt) - _min(other, posted.postedAt) < 1 days) return true;
        }
        return false;
    }

    function _leaf(uint256 site, uint256 hour, uint256 index) private view returns (IChallenges.Leaf memory) {
        bytes32[] memory proof = new bytes32[](entries[site][hour].length - 1);
        if (proof.length != 0) proof[0] = _leafHash(entries[site][hour][1 - index].hash);
        return IChallenges.Leaf(_record(site, hour, index), uint32(index), proof);
    }
}
