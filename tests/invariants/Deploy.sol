// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {VM} from "./Vm.sol";

interface ITestDollar {
    function mint(address to, uint256 amount) external;
    function approve(address spender, uint256 amount) external returns (bool);
    function setFrozen(address account, bool isFrozen) external;
    function setPaused(bool isPaused) external;
    function balanceOf(address account) external view returns (uint256);
}

/// @dev The package's own bytecode. Importing a contract would compile it again, and not as it is deployed.
function deploy(string memory name, bytes memory arguments) returns (address made) {
    string memory artifact = string.concat("offchain/sledger/chain/artifacts/", name, ".json");
    bytes memory code = bytes.concat(VM.getCode(artifact), arguments);
    assembly ("memory-safe") {
        made := create(0, add(code, 32), mload(code))
    }
    require(made != address(0), name);
}

/// @dev After its Payouts, which creates the Invoices.
function deploySettlement(ILedger ledger, ITestDollar token) returns (ISettlement) {
    // A free function has no `this`.
    address deployer;
    assembly ("memory-safe") {
        deployer := address()
    }
    address next = VM.computeCreateAddress(deployer, VM.getNonce(deployer) + 1);
    address payouts = deploy("Payouts", abi.encode(ledger.registry(), next));
    return ISettlement(deploy("Settlement", abi.encode(ledger, token, payouts)));
}
