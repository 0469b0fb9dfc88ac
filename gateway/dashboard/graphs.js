// The "Graphs" card: draws each graph with its measurements. It asks with the viewer's credential.

import { get, HttpError } from "./auth.js";
import { layOut, middle } from "./layers.js";
import { byId, formatCount, formatDuration, html, show, svg } from "./page.js";

/** @typedef {import("./layers.js").Place} Place */
/** @typedef {{id: string, tone: string, lines: string[]}} Box */

const TIMEOUT_MS = 5000;
const NODE_WIDTH = 190;
const LABEL_WIDTH = 90;
const COLUMN_GAP = 20;
const LINE_HEIGHT = 15;
const PADDING = 7;
/** A longer line of a node is cut short, and is whole in the node's tooltip. */
const MAX_TITLE_CHARACTERS = 20;
const MAX_LINE_CHARACTERS = 31;

/** @type {AbortController | undefined} The request that is under way. */
let request;

/** Cancels the request, so that it does not fill the page after a sign-out. */
export function forgetGraphs() {
  request?.abort();
  request = undefined;
  byId("graph-card").hidden = true;
}

/** Fetches and draws the graphs, unless a request is under way. @param {Overview} overview */
export async function showGraphs({ nodes }) {
  // Graphs are kept in a bucket, so a cluster with no keys has none.
  const hasKeys = nodes.some(({ vitals }) => vitals?.lanes.some((lane) => lane.indexes.keys > 0));
  if (request || (!hasKeys && byId("graph-card").hidden)) return;
  request = new AbortController();
  const { signal } = request;
  /** @type {{graphs: Graph[]} | Error} */
  const result = await get("v1/graphs", AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]))
    .then((response) => response.json())
    .catch((error) => error);
  if (signal.aborted) return;
  request = undefined;
  if (result instanceof Error) {
    const cause = result instanceof HttpError ? result.message : "the cluster does not answer";
    show("graph-trouble", html("span", {}, `Not up to date: ${cause}`));
    if (result instanceof HttpError) byId("graph-card").hidden = false;
    return;
  }
  byId("graph-card").hidden = result.graphs.length === 0;
  show("graph-trouble");
  showKeepingScroll(result.graphs.map(article));
}

/** Replaces the drawings, each of which stays scrolled as it was. @param {Element[]} articles */
function showKeepingScroll(articles) {
  const drawings = () => [...byId("graphs").querySelectorAll(".drawing")];
  const offsets = drawings().map(({ scrollLeft: left, scrollTop: top }) => ({ left, top }));
  show("graphs", ...articles);
  for (const [index, drawing] of drawings().entries()) drawing.scrollTo(offsets[index]);
}

/** @param {Graph} graph */
function article(graph) {
  const tones = { running: "good", degraded: "bad", invalid: "bad" };
  const tone = /** @type {Record<string, string>} */ (tones)[graph.state] ?? "warn";
  return html(
    "article",
    {},
    html("h3", {}, html("bdi", {}, graph.name), " ", html("span", { class: tone }, graph.state)),
    html("p", { class: "faint" }, summary(graph)),
    ...graph.problems.map((problem) => html("p", { class: "bad" }, problem)),
    html("div", { class: "drawing", tabindex: 0 }, drawing(graph)),
  );
}

/** @param {Graph} graph */
function summary({ configuration, completeness, promised_completeness: promised, retiring }) {
  const sentences = [];
  if (configuration) {
    const rates = Object.entries(configuration.rates)
      .filter(([, rate]) => rate > 0)
      .map(([source, rate]) => `, ${source} up to ${formatCount(rate)}/s`);
    const { index, count } = configuration;
    sentences.push(`Configuration ${index + 1} of ${count}${rates.join("")}.`);
  }
  if (promised !== null && completeness !== null) {
    sentences.push(`Completeness ${completeness.toFixed(2)}, promised ${promised}.`);
  }
  if (retiring.length > 0) {
    sentences.push(`Removed, and finishing their inputs: ${retiring.join(", ")}.`);
  }
  return sentences.join(" ");
}

/** Spells the counts that are not zero. @param {Record<string, number>} all */
function counts(all) {
  return Object.entries(all).flatMap(([what, n]) => (n > 0 ? `${formatCount(n)} ${what}` : []));
}

/** @param {GraphOperator} operator @param {Graph} graph @returns {Box} */
function operatorBox(operator, { agents }) {
  const { name, uses, replicas, partitions, measured_cost: cost } = operator;
  const copies = operator.copies.map((copy) => {
    const host = agents.find((agent) => agent.name === copy.agent)?.host ?? "gone";
    const held = Object.values(copy.partitions).filter((role) => role === copy.role).length;
    const share = partitions > 1 ? ` for ${held} of ${partitions}` : "";
    return `${copy.role}${share}: ${copy.agent} (${host})`;
  });
  const lines = [
    name,
    `${uses ?? "built in"}, ${replicas} ${replicas === 1 ? "replica" : "replicas"}`,
    cost === null ? "cost not measured" : `cost ${formatDuration(cost * 1e3)}`,
    `selectivity ${operator.measured_selectivity?.toFixed(2) ?? "not measured"}`,
    ...copies,
    ...counts({ capped: operator.capped, "sent to dead letters": operator.dead_letters }),
    ...(operator.is_running ? [] : ["not running"]),
  ];
  return { id: name, tone: operator.is_running ? "good" : "bad", lines };
}

/** A sink may have the name of another node, but no name has a space. @param {string} name */
function sinkId(name) {
  return `sink ${name}`;
}

/** The nodes, each after all that feed it. @param {Graph} graph @returns {Box[]} */
function boxes(graph) {
  return [
    ...graph.sources.map(({ name, topics, rate }) => ({
      id: name,
      tone: "first",
      lines: [name, `source, ${formatCount(rate)}/s`, topics.join(" ")],
    })),
    ...graph.operators.map((operator) => operatorBox(operator, graph)),
    ...graph.sinks.map(({ name, topic, priority }) => ({
      id: sinkId(name),
      tone: "second",
      lines: [name, `sink, priority ${priority}`, topic],
    })),
  ];
}

/** The left side of a column. @param {number} column */
function left(column) {
  const widths = Math.ceil(column / 2) * NODE_WIDTH + Math.floor(column / 2) * LABEL_WIDTH;
  return 1 + widths + column * COLUMN_GAP;
}

/** The right side of a column. @param {number} column */
function right(column) {
  return left(column + 1) - COLUMN_GAP;
}

/** @param {Graph} graph */
function drawing(graph) {
  const nodes = boxes(graph).map((box) => ({
    ...box,
    height: box.lines.length * LINE_HEIGHT + 2 * PADDING,
  }));
  const indexes = new Map(nodes.map(({ id }, index) => [id, index]));
  const edges = graph.edges.flatMap((edge) => {
    const from = indexes.get(edge.from);
    const to = indexes.get(edge.is_to_sink ? sinkId(edge.to) : edge.to);
    if (from === undefined || to === undefined || from >= to) return [];
    const lag = edge.lag_seconds === null ? [] : [`lag ${formatDuration(edge.lag_seconds * 1e3)}`];
    const losses = counts({ shed: edge.shed, expired: edge.expired, late: edge.late });
    const lines = [`${formatCount(edge.rate)}/s`, ...lag, ...losses];
    // The line runs through the middle of the label's place: below the rate, and above the rest.
    const height = 2 * LINE_HEIGHT * Math.max(1, lines.length - 1);
    return { from, to, lines, height, tone: losses.length > 0 ? "warn" : "faint" };
  });
  const { places, routes, columns, height } = layOut(nodes, edges);
  const width = columns === 0 ? 0 : right(columns - 1) + 1;
  // A drawing that is a little too wide shrinks to fit. A wider one scrolls.
  const scale = Math.max(0.75, Math.min(1, byId("graphs").clientWidth / (width + 2)));
  const size = { width: width * scale, height: height * scale, viewBox: `0 0 ${width} ${height}` };
  return svg(
    "svg",
    { ...size, role: "group", "aria-label": `The graph ${graph.name}` },
    ...edges.map((edge, n) => arrow(edge, [places[edge.from], ...routes[n], places[edge.to]])),
    ...nodes.map((node, n) => frame(node, places[n])),
  );
}

/** @param {Box} box @param {Place} place */
function frame({ tone, lines }, { column, top, height }) {
  const texts = lines.map((line, n) => {
    const most = n === 0 ? MAX_TITLE_CHARACTERS : MAX_LINE_CHARACTERS;
    const characters = [...line];
    const text = characters.length > most ? `${characters.slice(0, most - 1).join("")}…` : line;
    const y = top + PADDING + (n + 0.75) * LINE_HEIGHT;
    return svg("text", { x: left(column) + PADDING, y }, text);
  });
  return svg(
    "g",
    { class: `node ${tone}` },
    svg("title", {}, lines.join("\n")),
    svg("rect", { x: left(column), y: top, width: NODE_WIDTH, height, rx: 6 }),
    ...texts,
  );
}

/**
 * @param {{tone: string, lines: string[]}} edge
 * @param {Place[]} route The places of the sender, the label, any crossings, and the receiver.
 */
function arrow({ tone, lines }, route) {
  let path = `M${right(route[0].column)} ${middle(route[0])}`;
  for (const [n, place] of route.slice(1).entries()) {
    const [x, y, bend] = [left(place.column), middle(place), left(place.column) - COLUMN_GAP / 2];
    path += `C${bend} ${middle(route[n])} ${bend} ${y} ${x} ${y}`;
    path += n + 2 < route.length ? `H${right(place.column)}` : "m-5 -4l5 4l-5 4";
  }
  const [x, y] = [left(route[1].column) + LABEL_WIDTH / 2, middle(route[1])];
  const texts = lines.map((line, n) => svg("text", { x, y: y - 4 + n * (LINE_HEIGHT + 2) }, line));
  return svg("g", { class: `edge ${tone}` }, svg("path", { d: path }), ...texts);
}
