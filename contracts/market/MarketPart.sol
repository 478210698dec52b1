// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IMarketPart} from "../interfaces/IMarketPart.sol";
import {IRegistry} from "../interfaces/IRegistry.sol";

/// @title A contract that the Market obeys
abstract contract MarketPart is IMarketPart {
    IMarket internal immutable MARKET;
    ILedger internal immutable LEDGER;
    IRegistry internal immutable REGISTRY;

    /// @dev The Market does not exist yet. Its constructor checks both addresses.
    constructor(IMarket market_, ILedger ledger_) {
        MARKET = market_;
        LEDGER = ledger_;
        REGISTRY = IRegistry(ledger_.registry());
    }

    /// @inheritdoc IMarketPart
    function market() external view returns (address) {
        return address(MARKET);
    }

    /// @inheritdoc IMarketPart
    function ledger() external view returns (address) {
        return address(LEDGER);
    }
}
