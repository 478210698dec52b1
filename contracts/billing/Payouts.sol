// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IPayouts} from "../interfaces/IPayouts.sol";
import {IRegistry} from "../interfaces/IRegistry.sol";
import {ISettlement} from "../interfaces/ISettlement.sol";
import {Billing, HOLD, Leaf, NOTICE, WHOLE} from "../libraries/Billing.sol";
import {BPS} from "../libraries/Limits.sol";
import {Invoices} from "./Invoices.sol";

/// @title Sledger's payouts
/// @notice See `IPayouts`. It has no owner of its own and cannot be upgraded.
contract Payouts is IPayouts {
    struct Site {
        address issuer;
        // How many of the site's custodian keys the issuer is known not to be.
        uint24 keysChecked;
        bool isInvoiced;
        uint40 invoicedFrom;
        address taxPayee;
        uint40 closedUntil;
        address nextTaxPayee;
        uint40 nextTaxPayeeFrom;
    }

    struct Machine {
        uint64 powerPaid;
        uint64 powerCharged;
        uint40 chargedFor;
        uint32 ownerships;
        bool hasFormer;
        bool hasMoved;
    }

    struct Former {
        bytes32 machineId;
        bytes32 site;
    }

    struct Ownership {
        uint40 from;
        Share[] owners;
    }

    struct Receipts {
        uint128 received;
        uint128 power;
    }

    uint256 private constant LEAST_SHARE = WHOLE / 100;
    uint256 private constant LONGEST_PERIOD = 31 days;
    uint40 private constant NEVER = type(uint40).max;

    IRegistry private immutable REGISTRY;
    ISettlement private immutable SETTLEMENT;
    address private immutable INVOICES;

    bytes32[] private _siteIds;
    mapping(bytes32 site => Site) private _sites;
    mapping(bytes32 site => mapping(uint256 start => Period)) private _periods;
    mapping(bytes32 machineId => Machine) private _machines;
    mapping(bytes32 machineId => Former) private _formers;
    mapping(bytes32 machineId => mapping(uint256 index => Ownership)) private _ownerships;
    mapping(bytes32 machineId => mapping(uint256 start => Receipts)) private _receipts;

    /// @param settlement The address that the Settlement will have. It is created next, and checks this.
    constructor(IRegistry registry, ISettlement settlement) {
        REGISTRY = registry;
        SETTLEMENT = settlement;
        INVOICES = address(new Invoices(SETTLEMENT, Ownable(address(registry))));
    }

    /// @inheritdoc IPayouts
    function setIssuer(bytes32 site, address issuer) external {
        _requireGovernance();
        SETTLEMENT.requirePayable(issuer);
        Site storage state = _sites[site];
        if (state.issuer == address(0)) _siteIds.push(site);
        (state.issuer, state.keysChecked) = (issuer, 0);
        requireIssuer(site, issuer);
        _invoiceFrom(site, 0);
        emit IssuerSet(site, issuer);
    }

    /// @inheritdoc IPayouts
    function setTaxPayee(bytes32 site, address payee) external {
        _requireGovernance();
        SETTLEMENT.requirePayable(payee);
        Site storage state = _sites[site];
        state.taxPayee = _taxPayee(state);
        uint40 from = uint40(state.taxPayee == address(0) ? block.timestamp : block.timestamp + NOTICE);
        (state.nextTaxPayee, state.nextTaxPayeeFrom) = (payee, from);
        emit TaxPayeeSet(site, payee, from);
    }

    /// @inheritdoc IPayouts
    function setOwners(bytes32 site, bytes32[] calldata machineIds, Share[] calldata owners) external {
        _requireGovernance();
        for (uint256 i; i < machineIds.length; ++i) {
            _requireUnowned(machineIds[i]);
            uint40 from = _isNew(site, machineIds[i]) ? 0 : Billing.dayUp(block.timestamp + NOTICE);
            _list(site, machineIds[i], _invoiceFrom(site, from), owners);
        }
    }

    /// @inheritdoc IPayouts
    function move(bytes32 formerId, bytes32 site, bytes32 machineId) external {
        _requireGovernance();
        _requireUnowned(machineId);
        if (_machines[formerId].hasMoved) revert AlreadyMoved(formerId);
        IRegistry.Machine memory former = REGISTRY.getMachine(formerId);
        if (
            former.lastHour == NEVER || formerId == machineId || _machines[machineId].hasFormer
                || !_isNew(site, machineId)
        ) revert InvalidMove(formerId, machineId);

        (_machines[formerId].hasMoved, _machines[machineId].hasFormer) = (true, true);
        _formers[machineId] = Former(formerId, former.site);
        if (_ownershipAt(machineId, NEVER).owners.length != 0) _invoiceFrom(site, 0);
        emit MachineMoved(site, machineId, formerId);
    }

    /// @inheritdoc IPayouts
    function transferShare(bytes32 machineId, address to, uint32 sold) external {
        if (_machines[machineId].hasMoved) revert AlreadyMoved(machineId);
        Ownership storage latest = _ownershipAt(machineId, NEVER);
        Share[] memory owners = new Share[](latest.owners.length + 1);
        (uint256 held, uint32 bought) = (0, sold);
        for (uint256 i; i < owners.length - 1; ++i) {
            Share memory share = latest.owners[i];
            if (share.owner == msg.sender) {
                held = share.parts;
                share.parts = uint32(Math.saturatingSub(held, sold));
            }
            if (share.owner == to) (share.parts, bought) = (share.parts + sold, 0);
            owners[i] = share;
        }
        if (held < Math.max(sold, 1)) revert ShareTooSmall(machineId, msg.sender, held);
        owners[owners.length - 1] = Share(to, bought);
        uint40 from = uint40(Math.max(latest.from, Billing.dayUp(block.timestamp + 1)));
        _list(REGISTRY.getMachine(machineId).site, machineId, from, owners);
    }

    /// @inheritdoc IPayouts
    function closePeriod(bytes32 site, uint40 start, uint40 end, bytes32 root, uint24 count, bytes32 cid)
        external
    {
        requireIssuer(site, msg.sender);
        Period storage period = _periods[site][start];
        if (period.end == 0 || period.end != end) {
            uint40 next = _nextStart(site);
            bool fits = end > start && end - start <= LONGEST_PERIOD && end % 1 days == 0;
            if (start != next || !fits || end > block.timestamp) revert InvalidPeriod(site, next);
            ISettlement.Terms memory terms = SETTLEMENT.getTerms(site, start);
            uint256 most = uint256(terms.tariffUsdcPerKwh) * terms.maxWhPerMachineHour * (end - start);
            period.ceiling += uint64(most / (1000 * 1 hours));
            // The next period adds its own to this.
            _periods[site][end].ceiling = period.ceiling;
            (period.end, _sites[site].closedUntil) = (end, end);
        }
        (period.root, period.cid) = (root, cid);
        (period.count, period.committedAt) = (count, uint40(block.timestamp));
        emit PeriodClosed(site, start, end, cid);
    }

    /// @inheritdoc IPayouts
    function cancelPower(bytes32 site, uint40 start) external {
        _requireGovernance();
        Period storage period = _periods[site][start];
        if (block.timestamp >= period.committedAt + HOLD) revert HoldOver(uint40(period.committedAt + HOLD));
        period.count = 0;
        emit PowerCancelled(site, start);
    }

    /// @inheritdoc IPayouts
    function chargePower(bytes32 site, uint40 start, bytes32 machineId, Leaf calldata power) external {
        _charge(site, start, machineId, power);
    }

    /// @inheritdoc IPayouts
    function payPower(bytes32 machineId, uint256 amount) external {
        bytes32 site = REGISTRY.getMachine(machineId).site;
        address payee;
        (payee, amount) = _payCharged(site, machineId, amount);
        emit PowerPaid(site, machineId, msg.sender, payee, amount);
        SETTLEMENT.take(msg.sender, amount);
    }

    /// @inheritdoc IPayouts
    function split(bytes32 site, uint40 start, bytes32 machineId, uint256 amount, Leaf calldata power)
        external
        returns (uint256 powerPart)
    {
        if (msg.sender != INVOICES) revert NotInvoices(msg.sender);
        uint256 cost = _charge(site, start, machineId, power);
        powerPart = _payFormerPower(site, machineId, amount);
        ISettlement.Terms memory terms = SETTLEMENT.getTerms(site, start);
        uint256 powerHere = _payUpTo(machineId, cost, amount - powerPart, terms.powerPayee);
        powerPart += powerHere;

        // Splits the running total and credits the difference, so that instalments round as one payment would.
        Receipts storage receipts = _receipts[machineId][start];
        uint256 was = receipts.received - receipts.power;
        uint256 due = was + amount - powerPart;
        (receipts.received, receipts.power) =
        (receipts.received + uint128(amount), receipts.power + uint128(powerPart));
        (uint256 feeWas, uint256 feeDue) = (was * terms.feeBps / BPS, due * terms.feeBps / BPS);
        SETTLEMENT.credit(terms.feePayee, feeDue - feeWas);
        emit Collected(site, machineId, start, powerHere, feeDue - feeWas);
        _creditOwners(site, start, machineId, terms.owner, was - feeWas, due - feeDue);
    }

    /// @inheritdoc IPayouts
    function getSite(bytes32 site) external view returns (address, address, uint40) {
        return (_sites[site].issuer, _taxPayee(_sites[site]), _nextStart(site));
    }

    /// @inheritdoc IPayouts
    function getSites() external view returns (bytes32[] memory) {
        return _siteIds;
    }

    /// @inheritdoc IPayouts
    function getPeriod(bytes32 site, uint40 start) external view returns (Period memory) {
        return _periods[site][start];
    }

    /// @inheritdoc IPayouts
    function getStandings(bytes32[] calldata machineIds, uint40 start)
        external
        view
        returns (Standing[] memory standings)
    {
        standings = new Standing[](machineIds.length);
        for (uint256 i; i < machineIds.length; ++i) {
            bytes32 id = machineIds[i];
            standings[i] = Standing({
                received: _receipts[id][start].received,
                power: _receipts[id][start].power,
                powerPaid: _machines[id].powerPaid,
                powerCharged: _machines[id].powerCharged,
                formerId: _formers[id].machineId,
                owners: _ownershipAt(id, start).owners
            });
        }
    }

    /// @inheritdoc IPayouts
    function originOf(bytes32 machineId) external view returns (bytes32) {
        while (_machines[machineId].hasFormer) machineId = _formers[machineId].machineId;
        return machineId;
    }

    /// @inheritdoc IPayouts
    function parts() external view returns (address, address, address) {
        return (address(REGISTRY), address(SETTLEMENT), INVOICES);
    }

    /// @inheritdoc IPayouts
    function requireIssuer(bytes32 site, address caller) public {
        Site storage state = _sites[site];
        if (caller != state.issuer) revert NotIssuer(site, caller);
        for (uint256 keys = REGISTRY.getSite(site).keyCount; state.keysChecked < keys; ++state.keysChecked) {
            if (REGISTRY.getKey(site, state.keysChecked).key == caller) {
                revert IssuerIsCustodian(site, caller);
            }
        }
    }

    /// @inheritdoc IPayouts
    function invoicedFrom(bytes32 site) public view returns (uint40) {
        return _sites[site].isInvoiced ? _sites[site].invoicedFrom : NEVER;
    }

    /// @dev Ends payment by the day as soon after `day` as can be. Gives the first time from then on that is
    /// neither paid by the day nor in a closed period.
    function _invoiceFrom(bytes32 site, uint40 day) private returns (uint40) {
        (, uint40 paidUntil,) = SETTLEMENT.progressOf(site);
        Site storage state = _sites[site];
        day = uint40(Math.max(Math.max(day, paidUntil), state.closedUntil));
        (state.invoicedFrom, state.isInvoiced) = (uint40(Math.min(day, invoicedFrom(site))), true);
        return day;
    }

    /// @dev Shares of zero are left out.
    function _list(bytes32 site, bytes32 machineId, uint40 from, Share[] memory owners) private {
        Machine storage machine = _machines[machineId];
        // So that a machine gains at most one a day, and finding a period's stays cheap.
        if (machine.ownerships == 0 || _ownerships[machineId][machine.ownerships - 1].from != from) {
            ++machine.ownerships;
        }
        Ownership storage ownership = _ownerships[machineId][machine.ownerships - 1];
        ownership.from = from;
        delete ownership.owners;

        uint256 sum;
        for (uint256 i; i < owners.length; ++i) {
            if (owners[i].parts == 0) continue;
            SETTLEMENT.welcome(owners[i].owner);
            if (owners[i].parts < LEAST_SHARE) revert InvalidShares(machineId);
            for (uint256 j; j < i; ++j) {
                if (owners[j].owner == owners[i].owner) revert InvalidShares(machineId);
            }
            sum += owners[i].parts;
            ownership.owners.push(owners[i]);
        }
        if (sum != WHOLE) revert InvalidShares(machineId);
        emit OwnersSet(site, machineId, from, ownership.owners);
    }

    /// @dev Gives the cost of all the machine's power up to the period's end.
    function _charge(bytes32 site, uint40 start, bytes32 machineId, Leaf calldata power)
        private
        returns (uint64 cost)
    {
        Period storage period = _periods[site][start];
        uint40 heldUntil = period.count == 0 ? NEVER : uint40(period.committedAt + HOLD);
        if (block.timestamp < heldUntil) revert PowerNotCommitted(site, start, heldUntil);
        if (!Billing.proves(power, machineId, period.root, period.count)) revert WrongLeaf(machineId);
        cost = uint64(Math.min(power.amount, period.ceiling));
        // An issuer must not put in debt a machine that is another site's, or has long left. These two
        // questions are cheap, and answer for a machine's first period and its last.
        if (
            REGISTRY.gpusInService(site, machineId, period.end - 1 hours) == 0
                && REGISTRY.gpusInService(site, machineId, start) == 0
        ) {
            IRegistry.Machine memory listed = REGISTRY.getMachine(machineId);
            if (listed.site != site) revert NotOfSite(site, machineId);
            if (start > listed.lastHour + LONGEST_PERIOD) return cost;
        }
        Machine storage machine = _machines[machineId];
        if (start >= machine.chargedFor) (machine.powerCharged, machine.chargedFor) = (cost, start);
    }

    function _payFormerPower(bytes32 site, bytes32 id, uint256 most) private returns (uint256 total) {
        for (; _machines[id].hasFormer; id = _formers[id].machineId) {
            (address payee, uint256 paid) =
                _payCharged(_formers[id].site, _formers[id].machineId, most - total);
            if (paid != 0) emit PowerPaid(site, _formers[id].machineId, address(0), payee, paid);
            total += paid;
        }
    }

    function _payCharged(bytes32 site, bytes32 machineId, uint256 most)
        private
        returns (address payee, uint256 amount)
    {
        Machine storage machine = _machines[machineId];
        if (machine.powerCharged <= machine.powerPaid) return (payee, 0);
        payee = SETTLEMENT.getTerms(site, machine.chargedFor).powerPayee;
        amount = _payUpTo(machineId, machine.powerCharged, most, payee);
    }

    function _payUpTo(bytes32 machineId, uint256 cost, uint256 most, address payee)
        private
        returns (uint256 amount)
    {
        amount = Math.min(most, Math.saturatingSub(cost, _machines[machineId].powerPaid));
        _machines[machineId].powerPaid += uint64(amount);
        SETTLEMENT.credit(payee, amount);
    }

    /// @dev Each owner takes its share of what the earlier ones left. So the parts add up, and none ever shrinks.
    function _creditOwners(
        bytes32 site,
        uint40 start,
        bytes32 machineId,
        address unlisted,
        uint256 was,
        uint256 due
    ) private {
        Share[] storage owners = _ownershipAt(machineId, start).owners;
        for ((uint256 i, uint256 left) = (0, WHOLE); left != 0; ++i) {
            Share memory share = owners.length == 0 ? Share(unlisted, uint32(WHOLE)) : owners[i];
            (uint256 ownWas, uint256 ownDue) = (was * share.parts / left, due * share.parts / left);
            (was, due, left) = (was - ownWas, due - ownDue, left - share.parts);
            SETTLEMENT.credit(share.owner, ownDue - ownWas);
            emit OwnerCredited(site, machineId, share.owner, ownDue - ownWas);
        }
    }

    /// @dev One with no owners if the machine had none then, under any of its ids.
    function _ownershipAt(bytes32 machineId, uint40 time) private view returns (Ownership storage) {
        Machine storage machine = _machines[machineId];
        for (uint256 index = machine.ownerships; index != 0; --index) {
            if (_ownerships[machineId][index - 1].from <= time) return _ownerships[machineId][index - 1];
        }
        if (machine.hasFormer) return _ownershipAt(_formers[machineId].machineId, time);
        return _ownerships[machineId][machine.ownerships];
    }

    /// @dev Whether the owner in the site's terms cannot yet have counted on the machine's money.
    function _isNew(bytes32 site, bytes32 machineId) private view returns (bool) {
        REGISTRY.getSite(site);
        try REGISTRY.getMachine(machineId) returns (IRegistry.Machine memory listed) {
            if (listed.site != site) revert NotOfSite(site, machineId);
            (uint40 termsSetAt,,) = SETTLEMENT.progressOf(site);
            return
                block.timestamp < listed.firstHour || termsSetAt == 0 || block.timestamp < termsSetAt + 1 days;
        } catch (bytes memory reason) {
            // Any other failure, such as too little gas, says nothing.
            if (bytes4(reason) != IRegistry.UnknownMachine.selector) revert NotOfSite(site, machineId);
            return true;
        }
    }

    function _nextStart(bytes32 site) private view returns (uint40) {
        if (!_sites[site].isInvoiced) return 0;
        uint40 firstDay = SETTLEMENT.firstDayOf(site);
        return uint40(Math.max(Math.max(firstDay, _sites[site].invoicedFrom), _sites[site].closedUntil));
    }

    function _taxPayee(Site storage state) private view returns (address) {
        return block.timestamp < state.nextTaxPayeeFrom ? state.taxPayee : state.nextTaxPayee;
    }

    function _requireUnowned(bytes32 machineId) private view {
        if (_machines[machineId].hasMoved) revert AlreadyMoved(machineId);
        if (_ownershipAt(machineId, NEVER).owners.length != 0) revert AlreadyOwned(machineId);
    }

    function _requireGovernance() private view {
        if (msg.sender != Ownable(address(REGISTRY)).owner()) revert NotGovernance(msg.sender);
    }
}
