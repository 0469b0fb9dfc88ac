// The "Keys, ids and schedules" card: what each lane holds against its limits, and the counts of writes.

import { byId, formatCount, formatDuration, show, table } from "./page.js";

/** A lane is marked once it has this share of a limit, or a schedule this late, as in its health. */
const NEAR_LIMIT = 0.9;
const NOTABLY_OVERDUE_SECONDS = 10;

/** @type {(keyof IndexSizes)[]} */
const INDEXES = ["keys", "conditional_topics", "ids", "schedules"];
/** @type {[keyof KeyedTotals, string][]} */
const TOTALS = [
  ["stored", "writes stored"],
  ["duplicates", "duplicates"],
  ["conflicts", "conflicts"],
  ["refused", "refused"],
  ["reads", "reads"],
  ["expired_keys", "keys expired"],
  ["fired_schedules", "schedules fired"],
  ["denied_schedules", "denied"],
];

/** The rows of the lanes that `node` leads, and that are in use. @param {Member} node */
function rowsOf({ name, vitals }) {
  if (!vitals) return [];
  const limits = vitals.index_limits;
  return vitals.lanes.flatMap((lane, number) => {
    const { leader, indexes, awaiting_retry, schedule_overdue_seconds: overdue } = lane;
    const isUsed = awaiting_retry > 0 || INDEXES.some((index) => indexes[index] > 0);
    if (leader !== name || !isUsed) return [];
    const isNearLimit = INDEXES.some((index) => indexes[index] >= NEAR_LIMIT * limits[index]);
    const cells = [
      `${number}`,
      ...INDEXES.map((index) => `${formatCount(indexes[index])} of ${formatCount(limits[index])}`),
      formatDuration(overdue >= 1 ? Math.round(overdue) * 1e3 : null),
      formatCount(awaiting_retry),
    ];
    return { number, cells, tone: isNearLimit || overdue >= NOTABLY_OVERDUE_SECONDS ? "warn" : "" };
  });
}

/** @param {Overview} overview */
export function showIndexes({ nodes }) {
  const rows = nodes.flatMap(rowsOf).sort((a, b) => a.number - b.number);
  const sums = TOTALS.map(([total]) =>
    nodes.reduce((sum, { vitals }) => sum + (vitals?.totals.keyed[total] ?? 0), 0),
  );
  byId("index-card").hidden = rows.length === 0 && sums.every((sum) => sum === 0);
  const columns = {
    Lane: "",
    Keys: "number",
    "Conditional topics": "number",
    "Remembered ids": "number",
    "Pending schedules": "number",
    Overdue: "number",
    "Awaiting a retry": "number",
  };
  show("indexes", table(columns, rows, "No lane's leader reports any."));
  const counts = TOTALS.map(([, words], n) => `${formatCount(sums[n])} ${words}`);
  byId("keyed-totals").textContent = `Since the nodes started: ${counts.join(", ")}.`;
}
