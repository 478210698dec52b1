// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketBilling} from "./MarketBilling.sol";

/// @dev Plays the holders of balances and bonds, the token's issuer, and governance as it replaces operators.
abstract contract MarketMoney is MarketBilling {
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
        uint256 provider = _anyProvider();
        uint256 free = _freeBond(provider);
        _unbond(_siteOf(provider), _mostly(provider), _oneIn(3) ? free + _roll(2) : _roll(free / 8 + 1));
    }

    function collectBond(uint256 seed) external step(seed) {
        _collect(_anyProvider(), _roll(ACCOUNTS));
    }

    function setAgent(uint256 seed) external step(seed) {
        uint256 provider = _anyProvider();
        _setAgent(_siteOf(provider), _mostly(provider), NOBODY - _roll(3));
    }

    function replaceOperator(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        if (_oneIn(2)) _swapOperator(site);
        if (_oneIn(2)) return;
        uint256 provider = _oneIn(4) ? operators[site] : operators[site] ^ 1;
        bytes memory data = abi.encodeCall(market.evictBond, (_siteId(site), accounts[provider]));
        bool done = _try(_roll(ACCOUNTS), address(market), data);
        require(done == (provider != operators[site] && _isProvider(site, provider)), "M10: evictBond");
        if (done) _takeEviction(provider);
    }

    function _swapOperator(uint256 site) internal {
        registry.setOperator(_siteId(site), accounts[operators[site] ^= 1]);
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

    function _addBond(uint256 site, uint256 who, uint256 amount) internal {
        Stake storage stake = stakes[who];
        if (who < HOLDERS) _fund(who, amount);
        bool allowed = who == operators[site] && _free(who) >= amount && (stake.until == 0 || !_covers(who));
        bytes memory data =
            abi.encodeCall(market.addBond, (_siteId(site), uint128(amount), ownKeys[site], _revision(site)));
        require(_try(who, address(market), data) == allowed, "M10: addBond");
        if (!allowed) return;

        if (stake.since == 0) {
            (stake.agent, stake.since) = (NOBODY, block.timestamp);
            _takeVouch(who);
        }
        if (stake.until != 0) _note("returns of an evicted provider");
        (stake.amount, stake.until) = (stake.amount + amount, 0);
        Stake storage former = stakes[who ^ 1];
        if (former.since == 0 || former.until != 0) return;
        former.until = block.timestamp;
        _note("evictions by a successor");
    }

    function _setAgent(uint256 site, uint256 who, uint256 agent) internal {
        bool done =
            _try(who, address(market), abi.encodeCall(market.setAgent, (_siteId(site), accounts[agent])));
        require(done == _isProvider(site, who), "M10: setAgent");
        if (done) stakes[who].agent = agent;
    }

    function _unbond(uint256 site, uint256 who, uint256 amount) internal {
        bool done =
            _try(who, address(market), abi.encodeCall(market.unbond, (_siteId(site), uint128(amount))));
        require(!done || _isProvider(site, who), "M10: unbond");
        require(done == (_isProvider(site, who) && amount != 0 && amount <= _freeBond(who)), "M8: unbond");
        if (done) _leave(stakes[who], amount);
    }

    function _collect(uint256 provider, uint256 who) internal {
        Stake storage stake = stakes[provider];
        bytes memory data =
            abi.encodeCall(market.collectBond, (_siteId(_siteOf(provider)), accounts[provider]));
        bool done = _try(who, address(market), data);
        require(done == (stake.leaving != 0 && block.timestamp >= stake.leavesAt), "M9: the cool-down");
        if (done) stake.leaving = 0;
    }

    /// @dev Mostly one that operates its site now.
    function _anyProvider() internal returns (uint256) {
        return operators[_roll(2)] ^ (_oneIn(4) ? 1 : 0);
    }

    function _free(uint256 who) internal view returns (uint256) {
        return market.getBalance(accounts[who]).free;
    }

    function _revision(uint256 site) internal view returns (uint64) {
        return registry.getSite(_siteId(site)).revision;
    }

    function _covers(uint256 provider) private view returns (bool) {
        for (uint256 i; i < openIds.length; ++i) {
            if (deals[openIds[i]].provider == provider && !deals[openIds[i]].shed) return true;
        }
        return false;
    }
}
