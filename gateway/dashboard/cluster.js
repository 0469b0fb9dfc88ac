// The brokers, their links and lanes, the lagging subscribers and the events.

import { byId, clock, count, html, show, size, span, svg, table } from "./page.js";

/** Of more nodes, only links in trouble are drawn. Of more than the second, delays are left out. */
const MOST_MESHED = 12;
const MOST_LABELLED = 4;

/** @param {Member} node @returns {[string, string]} Its state and tone. */
function standing({ vitals, state }) {
  if (!vitals) return ["down", "bad"];
  if (vitals.full) return ["full", "bad"];
  return state === "active" ? ["up", "good"] : [state, "warn"];
}

/** @param {Overview} overview */
export function showCluster({ nodes, events, reported_by, time }) {
  const up = nodes.filter((node) => node.vitals).length;
  byId("standing").textContent = `${up} of ${nodes.length} nodes up`;
  byId("standing").className = up === nodes.length ? "good" : "bad";
  byId("source").textContent = `as ${reported_by} saw it at ${clock(time)}`;
  showOverlay(nodes);
  showNodes(nodes);
  showLanes(nodes);
  showLaggards(nodes);
  showStages(nodes);
  showEvents(events);
}

/** @param {Member[]} nodes */
function showOverlay(nodes) {
  const radius = Math.min(20, 240 / nodes.length);
  const reach = nodes.length > 1 ? 105 - radius : 0;
  const places = nodes.map((_, n) => {
    const angle = (2 * Math.PI * n) / nodes.length;
    return {
      x: 150 + 1.3 * reach * Math.sin(angle),
      y: (nodes.length === 3 ? 125 : 110) - reach * Math.cos(angle),
    };
  });
  const link = (/** @type {number} */ a, /** @type {number} */ b) => {
    const views = [
      [a, b],
      [b, a],
    ].map(([from, to]) => nodes[from].vitals?.links.find((link) => link.to === nodes[to].name));
    const isUp = views.every((view) => view?.up);
    const via = views[0]?.via ?? views[1]?.via;
    const isPlain = isUp && !via;
    if (isPlain && nodes.length > MOST_MESHED) return [];
    const [{ x: x1, y: y1 }, { x: x2, y: y2 }] = [places[a], places[b]];
    const label = isUp ? (via ? `via ${via}` : span(views[0]?.round_trip_ms ?? null)) : "down";
    const along = nodes.length > 3 && b - a === 2 ? 0.3 : 0.5;
    const text = svg("text", { x: x1 + (x2 - x1) * along, y: y1 + (y2 - y1) * along }, label);
    return svg(
      "g",
      { class: isPlain ? "faint" : isUp ? "warn" : "bad" },
      svg("title", {}, `${nodes[a].name} and ${nodes[b].name}: ${label}`),
      svg("line", { x1, y1, x2, y2, class: isPlain ? "" : "broken" }),
      nodes.length <= MOST_LABELLED || (isUp && via) ? text : "",
    );
  };
  const links = nodes.flatMap((_, b) => nodes.slice(0, b).flatMap((_, a) => link(a, b)));
  const circles = nodes.map((node, n) =>
    svg(
      "g",
      { class: standing(node)[1] },
      svg("title", {}, `${node.name}: ${standing(node)[0]}`),
      svg("circle", { cx: places[n].x, cy: places[n].y, r: radius }),
      nodes.length <= MOST_MESHED ? svg("text", places[n], node.name) : "",
    ),
  );
  show("overlay", ...links, ...circles);
}

/** @param {Member[]} nodes */
function showNodes(nodes) {
  const rows = nodes.map((node) => {
    const [{ vitals }, [state, tone]] = [node, standing(node)];
    const counts = vitals && [
      vitals.clients,
      vitals.subscriptions,
      vitals.recent.published,
      vitals.recent.delivered,
    ];
    const figures =
      vitals && counts
        ? [...counts.map(count), span(vitals.recent.latency_p99_ms), size(vitals.stored_bytes)]
        : [];
    const place = node.zone ? `${node.address} in ${node.zone}` : node.address;
    return { cells: [node.name, state, place, ...figures], tone: tone === "good" ? "" : tone };
  });
  const numbers = ["Clients", "Subscriptions", "In/s", "Out/s", "p99", "Stored"].map((name) => [
    name,
    "number",
  ]);
  show(
    "nodes",
    table({ Node: "name", State: "", Address: "", ...Object.fromEntries(numbers) }, rows),
  );
}

/** @param {Member[]} nodes */
function showLanes(nodes) {
  const lanes = nodes.find((node) => node.vitals)?.vitals?.lanes ?? [];
  const items = lanes.map((_, n) => {
    const leader = nodes.find((node) => node.vitals?.lanes[n].leader === node.name);
    const rate = leader?.vitals?.lanes[n].stored_per_second ?? 0;
    return html(
      "li",
      { class: leader ? "" : "bad" },
      `Lane ${n}: `,
      html("b", {}, leader?.name ?? "none"),
      html("span", { class: "faint" }, `${count(rate)}/s`),
    );
  });
  show("lanes", ...items);
}

/** @param {Member[]} nodes */
function showLaggards(nodes) {
  const all = nodes
    .flatMap((node) => node.vitals?.laggards ?? [])
    .sort((a, b) => b.lag_seconds - a.lag_seconds);
  const rows = all.map(({ name, client, lag_seconds }) => ({
    cells: [name, client ? "client" : "durable or group", span(Math.round(lag_seconds) * 1e3)],
  }));
  show(
    "laggards",
    table(
      { Subscriber: "text", Kind: "", Behind: "number" },
      rows,
      "Nobody is a second or more behind.",
    ),
  );
}

/** @param {Member[]} nodes */
function showStages(nodes) {
  const all = nodes
    .flatMap((node) => node.vitals?.stages ?? [])
    .sort((a, b) => a.name.localeCompare(b.name));
  const rows = all.map(({ name, active, standbys, lag_seconds }) => ({
    cells: [
      name,
      active?.copy ?? "none",
      active?.path ?? "–",
      count(active?.workers ?? 0),
      count(standbys),
      span(Math.round(lag_seconds * 1e3)),
    ],
    tone: active ? (active.path === "main" ? "" : "warn") : "bad",
  }));
  byId("stage-card").hidden = rows.length === 0;
  show(
    "stages",
    table(
      {
        Stage: "name",
        "Active copy": "name",
        Path: "name",
        Workers: "number",
        Standbys: "number",
        Lag: "number",
      },
      rows,
    ),
  );
}

/** @param {ClusterEvent[]} events */
function showEvents(events) {
  /** @type {Record<string, string>} */
  const tones = { down: "bad", gap: "warn", up: "good" };
  const rows = events.toReversed().map(({ time, kind, user, message }) => ({
    cells: [clock(time), user ? `${message} (by ${user})` : message],
    tone: tones[kind],
  }));
  show("events", table({ When: "", What: "text" }, rows, "Nothing has happened yet."));
}
