/** Checks an invoice or a note for its tenant. */

import { decodeFunctionResult, encodeFunctionData, erc20Abi, type Hex, zeroAddress } from "viem";
import { readContract, simulateContract } from "viem/actions";
import { invoicesAbi, payoutsAbi, settlementAbi } from "./abis.js";
import * as bills from "./bills.js";
import { Site } from "./bundles.js";
import type { Chain } from "./chain.js";
import { digestOfFolder, folderCid } from "./ipfs.js";
import {
  type Check,
  check,
  either,
  hourName,
  money,
  type Report,
  report,
  SledgerError,
  some,
  timeName,
} from "./report.js";
import { DAY, HOUR, overlapIn, packId, sum } from "./rules.js";
import { type Bill, billFile, type Content, type Invoice, invoiceFile, parse, ShapeError } from "./shapes.js";
import { orNothing, type Source } from "./sources.js";
import { counted, NOT_CHECKED, type Progress, readUsage, type Usage, unreadSince } from "./usage.js";

export interface InvoiceOptions {
  source?: Source | undefined;
  /** That of the tenant's own agreement, to check that the invoice is of it. */
  tenantRef?: Hex | undefined;
  progress?: Progress | undefined;
}

type Books = Awaited<ReturnType<typeof readBooks>>;
type Held = Books["invoices"][number];
type Version = Held["versions"][number];

// For how long after a post its key can be revoked.
const FINALITY = 7 * DAY;

export async function verifyInvoice(
  chain: Chain,
  file: Content,
  options: InvoiceOptions = {},
): Promise<Report> {
  const given = parse(invoiceFile, file);
  const { bill, note } = given;
  await chain.requireBilling(bill);
  const name = `${bill.site}-${`${given.number}`.padStart(6, "0")}${note ? `-N${note}` : ""}`;
  const title = `${note ? "Note" : "Invoice"} ${name} for ${money(given.totalUsdc)}, for the period from ${timeName(bill.start).slice(0, 10)}`;
  const site = new Site(chain, bill.site, options.source);
  const books = await readBooks(chain, bill);
  const held = books.invoices[given.number - 1];
  const version = held?.versions[note];
  // An endpoint that is behind may lack it, but cannot hold another in its place.
  if (!held || !version)
    return report(title, [check("issued", "unknown", `the chain does not hold ${name}`)]);
  if (version.cid !== bills.billDigest(bill)) return report(title, [await notAsIssued(site, bill, version)]);
  if (held.cancelled || !standing(held).includes(note)) {
    return report(title, [check("issued", "failed", "governance has cancelled it, so do not pay it")]);
  }

  const checks = [checkHeading(given, held, version)];
  const current = held.versions[held.current] ?? version;
  if (held.current !== note) {
    checks.push(
      check(
        "notes",
        "warning",
        `note ${held.current} has since made it ${money(current.total)}, which is checked here`,
      ),
    );
  }
  const [records, usage] = await checkRecords(site, books, held, current, bill, options.progress);
  const owed =
    sum(books.invoices.filter((each) => each.tenantRef === bill.tenantRef).map(balanceOf)) -
    books.account.credit;
  const due = balanceOf(held) > 0n ? balanceOf(held) : 0n;
  const overall = owed >= 0n ? `you owe ${money(owed)}` : `you have ${money(-owed)} of credit`;
  const doubt = "The printed names, due date, earlier notes and earlier balance are not checked";
  return report(title, [
    ...checks,
    ...records,
    // A correction that could not be read may be what gives an hour its agreed rate.
    checkTerms(given, records.some((each) => each.status === "unknown") ? undefined : usage),
    checkPayment(given, books),
    check(
      "account",
      "passed",
      `${money(due)} is still due on it, and across all your invoices ${overall}. ${doubt}`,
    ),
    options.tenantRef
      ? either(
          "tenant",
          options.tenantRef === bill.tenantRef,
          "it bills your agreement",
          "it bills another agreement",
        )
      : check("tenant", "skipped", "give your agreement and its salt to check that it is yours"),
    check("scope", "skipped", `${NOT_CHECKED} A machine missing from the invoice is not noticed.`),
  ]);
}

/** The site's invoices and the tenant's account, as they will stand once its plain transfers are swept in. */
async function readBooks(chain: Chain, { site, tenantRef }: Bill) {
  const { client } = chain;
  const contract = chain.at("Invoices", invoicesAbi);
  const own = [packId(site), tenantRef] as const;
  const [total, [, deposit], token] = await Promise.all([
    readContract(client, { ...contract, functionName: "invoiceCount", args: [own[0]] }),
    readContract(client, { ...contract, functionName: "getAccount", args: own }),
    readContract(client, { ...chain.at("Settlement", settlementAbi), functionName: "token" }),
  ]);
  const waiting = await readContract(client, {
    ...contract,
    address: token,
    abi: erc20Abi,
    functionName: "balanceOf",
    args: [deposit],
  });
  const sweep =
    waiting && total ? [encodeFunctionData({ ...contract, functionName: "sweep", args: own })] : [];
  const swept = async (call: Hex) => {
    const { result } = await simulateContract(client, {
      ...contract,
      functionName: "multicall",
      args: [[...sweep, call]],
    });
    return result.at(-1) ?? "0x";
  };
  const invoice = async (_: unknown, n: number) => {
    const data = await swept(
      encodeFunctionData({ ...contract, functionName: "getInvoice", args: [own[0], n + 1] }),
    );
    const [fields, versions] = decodeFunctionResult({ abi: invoicesAbi, functionName: "getInvoice", data });
    return { ...fields, number: n + 1, versions };
  };
  const data = await swept(encodeFunctionData({ ...contract, functionName: "getAccount", args: own }));
  const [account] = decodeFunctionResult({ abi: invoicesAbi, functionName: "getAccount", data });
  return { invoices: await Promise.all(Array.from({ length: total }, invoice)), account, deposit, token };
}

function balanceOf(held: Held): bigint {
  return held.cancelled ? 0n : (held.versions[held.current]?.total ?? 0n) - held.paid;
}

/** The versions that governance has not cancelled. */
function standing(held: Held, note = held.current): number[] {
  return note ? [note, ...standing(held, held.versions[note]?.follows ?? 0)] : [0];
}

async function fetchBill(site: Site, cid: Hex): Promise<Bill> {
  if (!site.source) throw new SledgerError("there is no evidence file or gateway to read its records from");
  const content = await site.source({ site: site.name, name: `${folderCid(cid)}`, cid }, "bill.json");
  if (digestOfFolder("bill.json", content) !== cid)
    throw new SledgerError("the source changed the published bill");
  return parse(billFile, content);
}

async function notAsIssued(site: Site, bill: Bill, version: Version): Promise<Check> {
  const published = await fetchBill(site, version.cid).catch(orNothing);
  const total = bills.totalOf(bill);
  const changed = [
    ...(published ? bills.differences(bill, published) : []),
    ...(total === version.total
      ? []
      : [`it comes to ${money(total)}, and was issued for ${money(version.total)}`]),
  ];
  return check(
    "issued",
    "failed",
    `it is not the one that was issued${changed.length ? `: ${some(changed)}` : ""}`,
  );
}

function checkHeading(given: Invoice, held: Held, version: Version): Check {
  const issuedOn = version.issuedAt - (version.issuedAt % DAY);
  const before = given.note ? held.versions[version.follows]?.cid : undefined;
  const wrong = [
    given.totalUsdc !== version.total &&
      `totalUsdc is ${money(given.totalUsdc)} here, and was issued as ${money(version.total)}`,
    given.issuedOn !== issuedOn &&
      `issuedOn is ${timeName(given.issuedOn)} here, and ${timeName(issuedOn)} on the chain`,
    (given.before ? bills.billDigest(given.before) : undefined) !== before &&
      "before is not the bill that it replaces",
  ].filter(Boolean);
  return either(
    "issued",
    wrong.length === 0,
    `it was issued on the chain, for ${money(version.total)}`,
    wrong.join("; "),
  );
}

/** Of the invoice as its latest note leaves it. */
async function checkRecords(
  site: Site,
  books: Books,
  held: Held,
  version: Version,
  given: Bill,
  progress: Progress | undefined,
): Promise<[Check[], Usage?]> {
  const { chain } = site;
  const failed = (detail: string): [Check[]] => [[check("records", "failed", detail)]];
  let bill: Bill;
  let earlier: Bill;
  try {
    bill = await fetchBill(site, version.cid);
    earlier = held.current ? await fetchBill(site, held.versions[version.follows]?.cid ?? version.cid) : bill;
  } catch (error) {
    if (error instanceof ShapeError)
      return failed(`commitment: its published file is wrong: ${error.message}`);
    if (error instanceof SledgerError) return [[check("records", "unknown", error.message)]];
    throw error;
  }
  const { end } = await readContract(chain.client, {
    ...chain.at("Payouts", payoutsAbi),
    functionName: "getPeriod",
    args: [packId(site.name), held.start],
  });
  const published = [
    bills.totalOf(bill),
    bill.taxUsdc,
    bills.partsRoot(bill),
    bill.parts.size,
    bill.tenantRef,
    bill.start,
  ];
  const committed = [version.total, version.tax, version.root, version.count, held.tenantRef, held.start];
  if (
    [...published, bill.end, bill.site, bill.chainId, bill.ledger].join() !==
    [...committed, end, site.name, given.chainId, given.ledger].join()
  ) {
    return failed("commitment: its published file does not match the chain");
  }
  const first = books.invoices.find(
    (it) => !it.cancelled && it.start === held.start && it.tenantRef === held.tenantRef,
  );
  if (first !== held) {
    // A note that waives all of it is the cure.
    return version.total
      ? failed(`twice: invoice ${first?.number} bills this tenant for the same hours`)
      : [[]];
  }

  const ids = [bill, given].flatMap((each) => [
    ...each.parts.keys(),
    ...each.lines.map((line) => line.machineId),
  ]);
  const listed = await Promise.all([...new Set(ids)].map((id) => chain.machine(id)));
  const machines = listed.flatMap((machine) => (machine?.site === site.name ? [machine] : []));
  const reserved = machines.map((machine) => machine.id).filter((id) => bill.parts.get(id));
  const fault = bills.repeatedLines(bill, held.start, end) ?? bills.wrongParts(bill, earlier, reserved);
  if (fault) return failed(fault);
  const keys = await chain.custodianKeys(site.name);
  const usage = await readUsage(site, machines, { start: held.start, end }, progress);
  const revokedSince = keys
    .filter((it) => it.voidSince && it.voidSince + FINALITY >= version.issuedAt)
    .map((it) => it.key);
  return [judge(bill, version.issuedAt, usage, revokedSince), usage];
}

function linesOf(usage: Usage, tenantRef: Hex, lastBatch?: number) {
  return usage.histories
    .flatMap((history) => counted(history, lastBatch))
    .flatMap(({ record: { machineId, hourStart }, lines }) =>
      lines.map((line) => ({ ...line, machineId, hourStart })),
    )
    .filter((line) => line.tenantRef === tenantRef);
}

/** What was right when it was issued is only out of date. */
function judge(bill: Bill, issuedAt: number, usage: Usage, revokedSince: readonly Hex[]): Check[] {
  const compare = (lastBatch?: number) => {
    const due = new Map<string, bills.BillLine>();
    for (const line of linesOf(usage, bill.tenantRef, lastBatch)) {
      const key = bills.keyOf(line);
      due.set(key, { ...line, gpuSeconds: line.gpuSeconds + (due.get(key)?.gpuSeconds ?? 0) });
    }
    return bills.wrongLines(bill.lines, [...due.values()]);
  };
  // A Safe may take a day to gather its signatures.
  const isOwed = (batch: number) =>
    batch <= bill.lastBatch || (usage.posts.get(batch)?.postedAt ?? 0) < issuedAt - DAY;
  const unread = usage.problems.filter((each) => each.status === "unknown");
  const fault = compare();
  if (!fault) {
    // Or else a source could hide the correction that the invoice ignores.
    const hidden = unread.find(({ batch }) => batch && isOwed(batch));
    if (hidden)
      return [check("records", "unknown", `a correction of these hours could not be read: ${hidden.detail}`)];
    const later = unread.filter(({ batch }) => batch).map(({ batch }) => batch);
    const others = usage.problems.filter(({ batch }) => batch <= bill.lastBatch).map((each) => each.detail);
    return [
      ...(later.length ? [unreadSince(Math.min(...later))] : []),
      check("records", "passed", "every line, and every machine's part, matches the verified records"),
      ...(others.length
        ? [check("audit", "warning", `it bills none of the records that did not verify: ${some(others)}`)]
        : []),
    ];
  }
  const lacking = unread.filter(({ batch }) => batch <= bill.lastBatch).map((each) => each.detail);
  if (lacking.length)
    return [check("records", "unknown", `some of its records could not be checked: ${some(lacking)}`)];
  if (!compare(bill.lastBatch)) {
    const first = usage.histories
      .flat()
      .reduce((low, { batch }) => (batch > bill.lastBatch ? Math.min(low, batch) : low), 2 ** 32);
    return [
      check(
        "records",
        isOwed(first) ? "failed" : "warning",
        `outdated: it does not count batch ${first}: ${fault}`,
      ),
    ];
  }
  if (
    [...usage.posts.values()].some(
      (it) => it.voided && revokedSince.includes(it.key) && it.postedAt <= issuedAt,
    )
  ) {
    return [check("records", "unknown", `outdated: posts may have been voided since: ${fault}`)];
  }
  return [check("records", "failed", fault)];
}

function checkTerms(given: Invoice, usage: Usage | undefined): Check {
  const { bill, terms } = given;
  const wrong = (usage ? linesOf(usage, bill.tenantRef, bill.lastBatch) : []).find(
    ({ hourStart, rateUsdcPerGpuHour }) =>
      terms.every(
        (it) =>
          it.rateUsdcPerGpuHour !== rateUsdcPerGpuHour ||
          hourStart + HOUR <= it.start ||
          hourStart + HOUR > it.end,
      ),
  );
  if (wrong) {
    return check(
      "terms",
      "failed",
      `its terms do not allow the rate of ${money(wrong.rateUsdcPerGpuHour)} for ${wrong.machineId} in ${hourName(wrong.hourStart)}`,
    );
  }
  const spans = terms.filter(({ start, end }) => bill.start <= start && start < end && end <= bill.end);
  // A minimum would count twice.
  if (overlapIn(spans)) return check("terms", "failed", "two of its terms cover the same hour");
  const [trueUp, tax] = bills.trueUpAndTax({ ...given, terms: spans });
  const stated = terms.map(
    (it) =>
      `${money(it.rateUsdcPerGpuHour)} a GPU-hour from ${hourName(it.start)} until ${hourName(it.end)}${it.minimumGpus ? `, for at least ${it.minimumGpus} GPUs` : ""}`,
  );
  const gives = `its stated terms give a true-up of ${money(trueUp)} and tax of ${money(tax)}`;
  // A note may waive all of an invoice that was issued twice.
  const agrees = (bill.trueUpUsdc === trueUp && bill.taxUsdc === tax) || !bills.totalOf(bill);
  return either(
    "terms",
    agrees,
    `${gives}. Compare them with your agreement: ${stated.join("; ")}`,
    `${gives}, but it bills other amounts`,
  );
}

function checkPayment({ payment, issuedOn }: Invoice, { token, deposit, account }: Books): Check {
  const refundTo = account.refundTo === zeroAddress ? payment.refundTo : account.refundTo;
  const advice = `pay to ${deposit}, and make sure that the refund address ${refundTo} is yours`;
  const paysRight = payment.token === token && payment.deposit === deposit;
  if (paysRight && payment.refundTo !== refundTo && account.redirectedAt >= issuedOn) {
    return check("payment", "warning", `the refund address has since been changed: ${advice}`);
  }
  return either(
    "payment",
    paysRight && payment.refundTo === refundTo,
    advice,
    `its addresses differ from those on the chain: ${advice}`,
  );
}
