// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Leaf} from "../libraries/Billing.sol";

/// @title Tenants' accounts and invoices
/// @notice Takes a tenant's money for an invoice, and lets each machine collect its part of it.
/// @dev The chain holds an invoice's total, and commits to its parts by machine. It does not check them against
/// the records: an audit does, and governance has seven days to cancel a wrong one. The Settlement holds the
/// money, so payers approve the Settlement. A site's invoices are numbered from one.
interface IInvoices {
    /// @param total The parts and the tax together.
    /// @param count The machines in the tree.
    /// @param root Of a tree that gives each machine its part.
    /// @param cid The digest in the CID of the folder that lists the parts and the usage behind them.
    struct Bill {
        uint64 total;
        uint64 tax;
        uint24 count;
        bytes32 root;
        bytes32 cid;
    }

    /// @notice An invoice as it was issued, which is version zero, or as the note of that number leaves it.
    /// @param covered What the machines and the tax payee that have collected under this version hold of it.
    /// @param follows The version that it replaced.
    struct Version {
        uint64 total;
        uint64 tax;
        uint64 covered;
        uint40 issuedAt;
        uint24 count;
        bytes32 root;
        bytes32 cid;
        uint16 follows;
    }

    /// @param start The start of its period.
    /// @param paid What it holds or has paid out of the tenant's money. Above the total after a credit note.
    /// @param drawn What has been collected from it, less what machines have given back.
    /// @param current The version that holds now.
    /// @param lastUnheld The version that holds if the notes are cancelled.
    /// @param versions How many it has had, cancelled ones included.
    struct Invoice {
        uint40 start;
        uint64 paid;
        uint64 drawn;
        uint16 current;
        uint16 lastUnheld;
        uint16 versions;
        bool cancelled;
        bytes32 tenantRef;
        address taxPayee;
    }

    /// @param refundTo Where refunds go. Zero if the account is not open.
    /// @param credit What the tenant has paid and no invoice has taken.
    /// @param received All that has been paid in for the tenant.
    /// @param redirectedAt When `refundTo` was last changed, or zero.
    struct Account {
        address refundTo;
        uint96 credit;
        uint104 received;
        uint104 refunded;
        uint40 redirectedAt;
    }

    /// @notice What one machine has collected from one invoice.
    /// @param part Its part in the version under which it last collected.
    /// @param versionAfter One more than that version's number. Zero if it has never collected.
    struct Draw {
        uint64 amount;
        uint64 part;
        uint16 versionAfter;
    }

    /// @notice The tenant has an account.
    event AccountOpened(bytes32 indexed site, bytes32 indexed tenantRef, address refundTo, address deposit);
    /// @notice The tenant's refunds now go to this address.
    event RefundsRedirected(bytes32 indexed site, bytes32 indexed tenantRef, address refundTo);
    /// @notice The invoice now has these amounts. `note` is zero when it is issued.
    event Billed(
        bytes32 indexed site,
        bytes32 indexed tenantRef,
        uint32 number,
        uint16 note,
        uint256 total,
        uint256 tax
    );
    /// @notice Governance cancelled the invoice.
    event InvoiceCancelled(bytes32 indexed site, bytes32 indexed tenantRef, uint32 number);
    /// @notice `payer`, which is the deposit address for a plain transfer, added to the tenant's credit.
    event Received(bytes32 indexed site, bytes32 indexed tenantRef, address payer, uint256 amount);
    /// @notice The tenant's credit paid this much of the invoice.
    event Applied(bytes32 indexed site, bytes32 indexed tenantRef, uint32 number, uint256 amount);
    /// @notice The invoice gave this much back to the tenant's credit.
    event Released(bytes32 indexed site, bytes32 indexed tenantRef, uint32 number, uint256 amount);
    /// @notice The tenant's credit was sent to its refund address.
    event Refunded(bytes32 indexed site, bytes32 indexed tenantRef, address to, uint256 amount);
    /// @notice The tax payee was credited with this much of the invoice.
    event TaxCollected(bytes32 indexed site, uint32 number, address payee, uint256 amount);
    /// @notice A credit note left the invoice short, and this much was put back. `payer` is zero if it came
    /// out of other receipts.
    event Repaid(bytes32 indexed site, uint32 number, address payer, uint256 amount);

    /// @notice The caller is not the Registry's owner.
    error NotGovernance(address caller);
    /// @notice The caller is neither the account's refund address nor the site's issuer.
    error NotIssuer(bytes32 site, address caller);
    /// @notice The tenant has an account already.
    error AccountExists(bytes32 tenantRef);
    /// @notice The tenant has no account at that site.
    error NoAccount(bytes32 tenantRef);
    /// @notice The next invoice or note has another number.
    error NumberOutOfOrder(uint256 expected, uint256 given);
    /// @notice No closed period starts then.
    error PeriodNotClosed(bytes32 site, uint40 start);
    /// @notice The tax is above the total, or the site has no tax payee.
    error InvalidTax(bytes32 site);
    /// @notice The site has no invoice of that number, or it is cancelled.
    error NoInvoice(bytes32 site, uint32 number);
    /// @notice Nothing is collected from the invoice until then.
    error InvoiceHeld(uint32 number, uint40 heldUntil);
    /// @notice The seven days in which it could be cancelled have passed.
    error HoldOver(uint40 heldUntil);
    /// @notice The proof does not give the machine that amount.
    error WrongLeaf(bytes32 machineId);
    /// @notice There is nothing to refund.
    error ZeroAmount();
    /// @notice The stablecoin at a deposit address is a payment, so only `refund` returns it.
    error TokenIsStablecoin();

    /// @notice Opens a tenant's account, and creates its deposit address. The issuer only.
    function openAccount(bytes32 site, bytes32 tenantRef, address refundTo) external;

    /// @notice Changes a tenant's refund address. Only that address and governance may.
    function redirectRefunds(bytes32 site, bytes32 tenantRef, address refundTo) external;

    /// @notice Issues the site's next invoice, which takes what it can of the tenant's credit. The issuer only.
    function issue(bytes32 site, uint32 number, bytes32 tenantRef, uint40 start, Bill calldata bill) external;

    /// @notice Issues an invoice's next debit or credit note. The issuer only.
    /// @dev What is due changes at once, and nothing is collected from the invoice for seven days.
    /// @param bill The whole invoice as the note leaves it. Its tree must keep every machine of the earlier
    /// versions, with a part of zero if need be.
    function amend(bytes32 site, uint32 number, uint16 note, Bill calldata bill) external;

    /// @notice Cancels an invoice within seven days of its issue. Its money returns to the tenant's credit.
    /// Governance only.
    function cancel(bytes32 site, uint32 number) external;

    /// @notice Within seven days of the latest note, cancels it and each that it was issued in the hold of.
    /// Governance only.
    function cancelNotes(bytes32 site, uint32 number) external;

    /// @notice Pays an invoice. Anyone may. What is above the amount due becomes the tenant's credit.
    function pay(bytes32 site, uint32 number, uint64 amount) external;

    /// @notice Takes in what was transferred to a tenant's deposit address. Anyone may.
    /// @dev It pays an invoice that lacks exactly that amount, or else the oldest first. The rest is credit.
    function sweep(bytes32 site, bytes32 tenantRef) external;

    /// @notice Sends another token that reached a deposit address to the refund address. Anyone may.
    function giveBack(bytes32 site, bytes32 tenantRef, address token) external;

    /// @notice Pays an invoice from its tenant's credit. Only the refund address and the issuer may.
    function applyCredit(bytes32 site, uint32 number) external;

    /// @notice Sends a tenant's credit to its refund address. Only that address and the issuer may.
    function refund(bytes32 site, bytes32 tenantRef) external;

    /// @notice Pays a machine's power, fee and owners from its part of what the invoice has been paid. Anyone may.
    /// @dev If a credit note has put its part below what it has collected, the difference becomes its debt. A
    /// machine's debts come out of whatever it next collects, the newest first.
    /// @param part Its leaf in the invoice's current version.
    /// @param power Its leaf in the period's power.
    /// @return received What was split.
    /// @return powerPart How much of that paid for power.
    function collect(bytes32 site, uint32 number, bytes32 machineId, Leaf calldata part, Leaf calldata power)
        external
        returns (uint256 received, uint256 powerPart);

    /// @notice The same for the invoice's tax, which goes to the tax payee. Anyone may.
    function collectTax(bytes32 site, uint32 number) external returns (uint256 received);

    /// @notice After a credit note, gives the tenant back what no machine can still collect. Anyone may.
    /// @dev That pays the tenant's open invoices as a transfer would, and the rest is its credit.
    function release(bytes32 site, uint32 number) external;

    /// @notice Pays up to `amount` of the debts of a machine, or of a tax payee given as its address.
    function repay(bytes32 debtor, uint256 amount) external;

    /// @notice What credit notes have left a machine, or a tax payee, to give back.
    function debtOf(bytes32 debtor) external view returns (uint256);

    /// @notice How many invoices the site has issued.
    function invoiceCount(bytes32 site) external view returns (uint32);

    /// @notice An invoice, and every version that it has had.
    function getInvoice(bytes32 site, uint32 number) external view returns (Invoice memory, Version[] memory);

    /// @notice What each machine has collected from an invoice. The id zero stands for the tax.
    function getDraws(bytes32 site, uint32 number, bytes32[] calldata machineIds)
        external
        view
        returns (Draw[] memory);

    /// @notice A tenant's account, and its deposit address, which is known before the account opens.
    function getAccount(bytes32 site, bytes32 tenantRef)
        external
        view
        returns (Account memory, address deposit);
}
