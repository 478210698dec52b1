// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketModel} from "./MarketModel.sol";

/// @dev Plays the holders of balances and bonds, the token's issuer, and governance as it replaces operators.
abstract contract MarketMoney is MarketModel {
    uint256[2] internal operators = [2, 4];
    bool internal paused;
    uint256 internal frozen = NOBODY;

    function deposit(uint256 seed) external step(seed) {
        _deposit(_roll(HOLDERS), 1 + _roll(200e6));
    }

    function withdraw(uint256 seed) external step(seed) {
        (uint256 who, uint256 to) = (_roll(HOLDERS), _roll(HOLDERS));
        uint256 free = _free(who);
        uint256 amount = _oneIn(2) ? free + _roll(2) : _roll(free + 1);
        bool done =
            _try(who, address(market), abi.encodeCall(market.withdraw, (uint128(amount), accounts[to])));
        require(!done || amount <= free, "M1: locked money was withdrawn");
        require(done || amount == 0 || amount > free || paused || to == frozen, "M5: free money was kept");
        if (done) worth[who] -= amount;
    }

    function upsetToken(uint256 seed) external step(seed) {
        dollar.setPaused(paused = _oneIn(4));
        dollar.setFrozen(accounts[frozen], false);
        dollar.setFrozen(accounts[frozen = _roll(HOLDERS)], true);
    }

    function addBond(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        _addBond(site, _mostly(operators[site]), 1 + _roll(5e6));
    }

    function unbond(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        uint256 free = _freeBond(site);
        _unbond(site, _mostly(stakes[site].provider), _oneIn(3) ? free + _roll(2) : _roll(free / 8 + 1));
    }

    function collectBond(uint256 seed) external step(seed) {
        _collect(_roll(2), _roll(ACCOUNTS));
    }

    function setAgent(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        _setAgent(site, _mostly(stakes[site].provider), HOLDERS + _roll(3));
    }

    /// @dev A site takes no bookings between two providers, so the old one is often put back.
    function replaceOperator(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        if (operators[site] != stakes[site].provider || _oneIn(3)) {
            registry.setOperator(_siteId(site), accounts[operators[site] ^= 1]);
        }
        if (_oneIn(2)) _evict(site, _roll(ACCOUNTS));
    }

    function evictBond(uint256 seed) external step(seed) {
        _evict(_roll(2), _roll(ACCOUNTS));
    }

    function _deposit(uint256 who, uint256 amount) internal {
        if (!paused && who != frozen) dollar.mint(accounts[who], amount);
        bool done = _try(who, address(market), abi.encodeCall(market.deposit, (uint128(amount))));
        require(done == (!paused && who != frozen), "M1: deposit");
        if (done) worth[who] += amount;
    }

    function _fund(uint256 who, uint256 amount) internal {
        if (_free(who) < amount) _deposit(who, amount + 100e6);
    }

    function _addBond(uint256 site, uint256 who, uint256 amount) internal returns (bool done) {
        Stake storage stake = stakes[site];
        if (who < HOLDERS) _fund(who, amount);
        bool allowed = who == operators[site] && _free(who) >= amount;
        if (who != stake.provider) allowed = allowed && stake.amount + stake.leaving == 0 && !_covers(site);
        done = _try(who, address(market), abi.encodeCall(market.addBond, (_siteId(site), uint128(amount))));
        require(done == allowed, "M10: addBond");
        if (!done) return false;
        if (who != stake.provider) {
            if (stake.since != 0) _note("bonds taken over");
            (stake.provider, stake.agent, stake.since) = (who, NOBODY, block.timestamp);
        }
        stake.amount += amount;
        stake.until = 0;
    }

    function _setAgent(uint256 site, uint256 who, uint256 agent) internal {
        bool done =
            _try(who, address(market), abi.encodeCall(market.setAgent, (_siteId(site), accounts[agent])));
        require(done == (who == stakes[site].provider), "M10: setAgent");
        if (done) stakes[site].agent = agent;
    }

    function _unbond(uint256 site, uint256 who, uint256 amount) internal {
        bool done =
            _try(who, address(market), abi.encodeCall(market.unbond, (_siteId(site), uint128(amount))));
        bool allowed = who == stakes[site].provider && (stakes[site].until == 0 || who == operators[site]);
        require(!done || allowed, "M10: unbond");
        require(done == (allowed && amount != 0 && amount <= _freeBond(site)), "M8: unbond");
        if (done) _leave(stakes[site], amount);
    }

    function _collect(uint256 site, uint256 who) internal {
        Stake storage stake = stakes[site];
        bool done = _try(who, address(market), abi.encodeCall(market.collectBond, (_siteId(site))));
        require(done == (stake.leaving != 0 && block.timestamp >= stake.leavesAt), "M9: the cool-down");
        if (done) stake.leaving = 0;
    }

    function _evict(uint256 site, uint256 who) internal {
        Stake storage stake = stakes[site];
        bool done = _try(who, address(market), abi.encodeCall(market.evictBond, (_siteId(site))));
        require(done == (operators[site] != stake.provider), "M10: evictBond");
        if (!done) return;
        if (stake.until == 0) {
            stake.until = block.timestamp;
            _note("evictions");
        }
        if (stake.leaving == 0 && _freeBond(site) != 0) _leave(stake, _freeBond(site));
    }

    function _free(uint256 who) internal view returns (uint256) {
        return market.getBalance(accounts[who]).free;
    }

    function _leave(Stake storage stake, uint256 amount) private {
        stake.amount -= amount;
        stake.leaving += amount;
        stake.leavesAt = block.timestamp + 8 days;
    }

    function _covers(uint256 site) private view returns (bool) {
        for (uint256 i; i < openIds.length; ++i) {
            if (deals[openIds[i]].machine / 2 == site && !deals[openIds[i]].shed) return true;
        }
        return false;
    }
}
