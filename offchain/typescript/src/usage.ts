/** What some machines' records, supplements and corrections add up to. Only their own files are fetched. */

import { entryName, recordPath, type Site } from "./bundles.js";
import { checkFetched, Entry } from "./entries.js";
import { type Check, check, hourName, SledgerError } from "./report.js";
import { HOUR, type Machine, type Post, serves } from "./rules.js";
import type { Line, SignedRecord } from "./shapes.js";

export const NOT_CHECKED =
  "Only these machines were checked, and not the other machines or the site's totals.";

/** Is told how many machine-hours are checked, and how many there are. */
export type Progress = (done: number, total: number) => void;

/** An entry that verified. `batch` is zero for a record. */
export interface Verified {
  record: SignedRecord;
  lines: readonly Line[];
  batch: number;
}

export interface Problem extends Check {
  batch: number;
}

export interface Usage {
  /** Each machine-hour's entries, oldest first. */
  histories: Verified[][];
  /** Those that failed or could not be checked, with the failures first. */
  problems: Problem[];
  /** Every post that was read, by its batch's number or its hour's name. */
  posts: Map<number | string, Post>;
}

const HOURS_AT_ONCE = 16;

/** Of the batches up to `lastBatch`, the latest correction replaces all else, but for a supplement that it lacks. */
export function counted(history: readonly Verified[], lastBatch = Number.POSITIVE_INFINITY): Verified[] {
  const entries = history.filter((each) => each.batch <= lastBatch);
  const latest = entries.findLast((each) => each.record.reason);
  if (!latest) return entries;
  const lacksSupplement = entries[0]?.batch === 0 && entries[0].record.samples === latest.record.samples;
  return [latest, ...entries.filter((each) => lacksSupplement && each.batch && !each.record.reason)];
}

/** By the name of each entry, the batches that hold it. A batch's CID proves that it holds no others. */
export async function searchBatches(
  site: Site,
  numbers: readonly number[],
  isWanted: (file: string) => boolean,
) {
  const found = new Map<string, number[]>();
  const problems: Problem[] = [];
  await inParallel(numbers, async (batch) => {
    const bundle = await site.batch(batch);
    try {
      for (const file of bundle.post?.voided ? [] : (await site.listing(bundle)).keys()) {
        if (isWanted(file))
          found.set(
            file,
            [...(found.get(file) ?? []), batch].sort((a, b) => a - b),
          );
      }
    } catch (error) {
      if (!(error instanceof SledgerError)) throw error;
      problems.push({ ...check("source", "unknown", `batch ${batch}: ${error.message}`), batch });
    }
  });
  return { batchesOf: (entry: string) => found.get(recordPath(entry)) ?? [], problems };
}

export async function readUsage(
  site: Site,
  machines: readonly Machine[],
  { start, end }: { start: number; end: number },
  progress?: Progress,
): Promise<Usage> {
  const first = Math.max(
    start,
    machines.reduce((low, each) => Math.min(low, each.firstHour), end),
  );
  const hours = Array.from({ length: (end - first) / HOUR }, (_, n) => first + n * HOUR);
  const tasks = machines.flatMap((machine) =>
    hours
      .filter((hour) => serves(machine, site.name, hour))
      .map((hour) => ({ machineId: machine.id, hourStart: hour })),
  );
  // Read first, since an RPC endpoint keeps a block's state only for minutes.
  const numbers = await site.chain.batchesSince(site.name, start);
  const posts: Usage["posts"] = new Map();
  await inParallel(
    [...new Set(tasks.map((task) => task.hourStart))],
    async (hour) => {
      const post = await site.chain.hour(site.name, hour);
      if (post) posts.set(hourName(hour), post);
    },
    4 * HOURS_AT_ONCE,
  );
  await inParallel(numbers, async (number) => {
    const post = await site.chain.batch(site.name, number);
    if (post) posts.set(number, post);
  });

  const ids = new Set(machines.map((machine) => machine.id));
  const { batchesOf, problems } = await searchBatches(site, numbers, (file) =>
    ids.has(file.split("@")[0] ?? ""),
  );
  const histories: Verified[][] = [];
  await inParallel(tasks, async (task) => {
    histories.push(await readHistory(site, task, batchesOf(entryName({ ...task, batch: 0 })), problems));
    progress?.(histories.length, tasks.length);
  });
  problems.sort(
    (one, other) => one.status.localeCompare(other.status) || one.detail.localeCompare(other.detail),
  );
  return { histories, problems, posts };
}

async function readHistory(
  site: Site,
  task: { machineId: string; hourStart: number },
  batches: readonly number[],
  problems: Problem[],
): Promise<Verified[]> {
  const history: Verified[] = [];
  const isVoid = (await site.hour(task.hourStart)).post?.voided;
  for (const batch of isVoid ? batches : [0, ...batches]) {
    const place = batch ? { ...task, batch } : task;
    const found = await checkFetched(site, await site.bundleOf(place), entryName(place));
    const isSupplement = found instanceof Entry && found.kind === "Supplement";
    if (isVoid && isSupplement) continue;
    const faults = (found instanceof Entry ? found.checks : [found]).filter((it) =>
      ["failed", "unknown"].includes(it.status),
    );
    const earlier = history.find((each) => each.batch && !each.record.reason);
    if (isSupplement && earlier)
      faults.push(check("link", "failed", `batch ${earlier.batch} has already added to this record`));
    if (isSupplement && history[0]?.batch !== 0)
      faults.push(check("link", "unknown", "the record that it adds to is not verified"));

    const worst = faults.find((each) => each.status === "failed") ?? faults[0];
    const where = `${hourName(task.hourStart)} ${task.machineId}${batch ? ` batch ${batch}` : ""}`;
    if (worst) problems.push({ ...worst, detail: `${where}: ${worst.detail}`, batch });
    // A record still counts if only the hour before it is not at hand.
    const counts = faults.every((each) => !batch && each.name === "link" && each.status === "unknown");
    if (found instanceof Entry && counts)
      history.push({ record: found.record, lines: found.proof?.leases ?? [], batch });
  }
  return history;
}

async function inParallel<T>(
  items: readonly T[],
  work: (item: T) => Promise<void>,
  atOnce = HOURS_AT_ONCE,
): Promise<void> {
  const waiting = items.values();
  const worker = async () => {
    for (const item of waiting) await work(item);
  };
  await Promise.all(Array.from({ length: atOnce }, worker));
}

export function unreadSince(batch: number): Check {
  const detail = `batch ${batch} was posted later and could not be read, so a correction may have changed these hours since`;
  return check("later", "warning", detail);
}
