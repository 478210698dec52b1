/** The arithmetic of an invoice's public part, and what the chain holds of it. */

import { encodePacked, type Hex, keccak256, stringToBytes } from "viem";
import { digestOfFolder } from "./ipfs.js";
import { hourName, money, some, timeName } from "./report.js";
import { charge, HOUR, packId, rootOf, sum } from "./rules.js";
import type { Bill, Invoice } from "./shapes.js";

export type BillLine = Pick<Bill["lines"][number], "machineId" | "rateUsdcPerGpuHour" | "gpuSeconds">;

const CENT = 10_000n;
const toCents = (amount: bigint) => (amount / CENT) * CENT;
const sortedById = (amounts: ReadonlyMap<string, bigint>) =>
  [...amounts].sort(([one], [other]) => (one < other ? -1 : 1));

/** A bill has one line for each machine and rate. */
export const keyOf = (line: BillLine) => `${line.machineId} ${line.rateUsdcPerGpuHour}`;
export const amountOf = (line: BillLine) => toCents(charge(line.gpuSeconds, line.rateUsdcPerGpuHour));
export const usageOf = (lines: readonly BillLine[]) => sum(lines.map(amountOf));
export const totalOf = (bill: Bill) => usageOf(bill.lines) + bill.trueUpUsdc + bill.taxUsdc;

export function partsRoot(bill: Bill): Hex {
  const entry = ([id, part]: [string, bigint]) =>
    keccak256(encodePacked(["bytes32", "uint256"], [packId(id), part]));
  return rootOf(sortedById(bill.parts).map(entry));
}

/** The digest in the CID of its published folder. */
export function billDigest(bill: Bill): Hex {
  const spell = (key: string, value: unknown) => {
    if (["start", "end", "firstHour", "lastHour"].includes(key)) return timeName(value as number);
    return typeof value === "bigint" ? `${value}` : value;
  };
  // By hand, since an object would put the ids that are numbers first.
  const parts = sortedById(bill.parts).map(([id, part]) => `"${id}":"${part}"`);
  const text = `${JSON.stringify({ ...bill, parts: undefined }, spell).slice(0, -1)},"parts":{${parts}}}\n`;
  return digestOfFolder("bill.json", stringToBytes(text));
}

/** Each figure of a bill, by its name in words. */
function figuresOf(bill: Bill): Map<string, string> {
  const seen = new Map<string, number>();
  const lines = bill.lines.flatMap((line): [string, string][] => {
    const again = seen.get(line.machineId) ?? 0;
    seen.set(line.machineId, again + 1);
    const name = `${line.machineId}${again ? ` (line ${again + 1})` : ""}`;
    return [
      [`gpuSeconds of ${name}`, `${line.gpuSeconds}`],
      [`the rate of ${name}`, money(line.rateUsdcPerGpuHour)],
      [`the span of ${name}`, `${hourName(line.firstHour)} to ${hourName(line.lastHour)}`],
    ];
  });
  return new Map([
    ...lines,
    ["the true-up", money(bill.trueUpUsdc)],
    ["the tax", money(bill.taxUsdc)],
    ...[...bill.parts].map(([id, part]): [string, string] => [`the part of ${id}`, money(part)]),
    ["the period", `${timeName(bill.start)} to ${timeName(bill.end)}`],
    ["tenantRef", bill.tenantRef],
    ["lastBatch", `${bill.lastBatch}`],
  ]);
}

export function differences(given: Bill, published: Bill): string[] {
  const [ours, theirs] = [figuresOf(given), figuresOf(published)];
  return [...new Set([...ours.keys(), ...theirs.keys()])]
    .filter((name) => ours.get(name) !== theirs.get(name))
    .map(
      (name) =>
        `${name} is ${ours.get(name) ?? "absent"} here, and was published as ${theirs.get(name) ?? "absent"}`,
    );
}

/** What the invoice's own terms give. */
export function trueUpAndTax({ bill, terms, taxPartsPerMillion }: Invoice): [bigint, bigint] {
  const gpuHours = (span: Invoice["terms"][number]) =>
    (BigInt(span.minimumGpus) * BigInt(span.end - span.start)) / BigInt(HOUR);
  const committed = toCents(sum(terms.map((span) => gpuHours(span) * span.rateUsdcPerGpuHour)));
  const usage = usageOf(bill.lines);
  const trueUp = committed > usage ? committed - usage : 0n;
  return [trueUp, toCents(((usage + trueUp) * BigInt(taxPartsPerMillion)) / 1_000_000n + CENT / 2n)];
}

// Each of these gives the audit's cause and its detail, or nothing if the bill is right.

export function repeatedLines({ lines }: Bill, start: number, end: number): string | undefined {
  const seen = new Set<string>();
  for (const line of lines) {
    const key = keyOf(line);
    if (seen.has(key)) return `twice: two lines bill ${line.machineId} at one rate`;
    seen.add(key);
    const stray = [line.firstHour, line.lastHour].find((hour) => hour < start || hour >= end);
    if (stray !== undefined)
      return `twice: it bills ${hourName(stray)} of ${line.machineId}, which belongs to another period`;
  }
  return undefined;
}

function byMachine(lines: readonly BillLine[]): Map<string, bigint> {
  const amounts = new Map<string, bigint>();
  for (const line of lines.filter(amountOf))
    amounts.set(line.machineId, (amounts.get(line.machineId) ?? 0n) + amountOf(line));
  return amounts;
}

/** With no usage, the true-up goes in equal parts to the `reserved` machines. */
export function wrongParts(bill: Bill, earlier: Bill, reserved: readonly string[]): string | undefined {
  const due = byMachine(bill.lines);
  const weights = due.size ? new Map(due) : new Map(reserved.map((id) => [id, 1n]));
  let [left, weightLeft] = [bill.trueUpUsdc, sum(weights.values())];
  for (const [id, weight] of sortedById(weights)) {
    const part = (left * weight) / weightLeft;
    if (part) due.set(id, (due.get(id) ?? 0n) + part);
    [left, weightLeft] = [left - part, weightLeft - weight];
  }
  const omitted = [...new Set([...due.keys(), ...earlier.parts.keys()])].filter((id) => !bill.parts.has(id));
  if (omitted.length) return `omitted: its parts leave out ${some(omitted)}`;
  for (const [id, part] of sortedById(bill.parts)) {
    if (part !== (due.get(id) ?? 0n))
      return `shifted: it gives ${id} ${money(part)}, and its lines give ${money(due.get(id) ?? 0n)}`;
  }
  return sum(bill.parts.values()) === totalOf(bill) - bill.taxUsdc
    ? undefined
    : "omitted: its true-up goes to no machine";
}

export function wrongLines(given: readonly BillLine[], due: readonly BillLine[]): string | undefined {
  const charged = (lines: readonly BillLine[]) =>
    new Map(lines.filter(amountOf).map((it) => [`${keyOf(it)} ${amountOf(it)}`, it.machineId]));
  const [ours, theirs] = [charged(given), charged(due)];
  const wrong = new Set(
    [...ours, ...theirs].filter(([key]) => ours.has(key) !== theirs.has(key)).map(([, id]) => id),
  );
  const [first] = [...wrong].sort();
  if (!first) return undefined;
  const excess = usageOf(given) - usageOf(due);
  const cause = excess > 0n ? "inflated" : wrong.size > 1 && !excess ? "shifted" : "misstated";
  const [billed, owed] = [given, due].map((lines) => money(byMachine(lines).get(first) ?? 0n));
  return `${cause}: it bills ${billed} for ${first}, and the records give ${owed}`;
}
