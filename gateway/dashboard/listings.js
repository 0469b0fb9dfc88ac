// The cards that list a bucket's keys and the pending schedules, a page at a time. They ask only when
// the viewer does, and with the viewer's credential.

import { get, HttpError } from "./auth.js";
import { byId, formatBytes, formatTime, html, show, table } from "./page.js";

/** @typedef {{name: string, topic: string, due: string, cron: string | null, time_zone: string | null, user: string, payload_bytes: number}} Schedule */

const PAGE_ROWS = "100";
const MAX_VALUE_CHARACTERS = 2000;

/** @type {Map<string, AbortController>} The latest request for each element that shows a response. */
const requests = new Map();

/** Cancels every request, so that none fills the page after a sign-out. */
export function forgetListings() {
  for (const request of requests.values()) request.abort();
  requests.clear();
}

/**
 * Fills the element `id` from the response to `path`, or with the reason why there is none.
 * @param {string} id
 * @param {string} path
 * @param {(response: Response) => Promise<Node[]>} render
 */
async function load(id, path, render) {
  requests.get(id)?.abort();
  const request = new AbortController();
  requests.set(id, request);
  show(id, html("p", { class: "faint" }, "Loading"));
  const children = await get(path, request.signal)
    .then(render)
    .catch((error) => {
      const problem = error instanceof HttpError ? error.message : "The node cannot be reached";
      return [html("p", { class: "bad" }, problem)];
    });
  if (!request.signal.aborted) byId(id).replaceChildren(...children);
}

/** @param {string} label @param {() => void} onClick */
function button(label, onClick) {
  const element = html("button", { type: "button" }, label);
  element.addEventListener("click", onClick);
  return element;
}

/** @param {string} bucket @param {string} pattern @param {string} from The first key of the page. */
export function listKeys(bucket, pattern, from = "") {
  requests.get("key-value")?.abort();
  show("key-value");
  const query = new URLSearchParams({ pattern, from, limit: PAGE_ROWS });
  load("keys", `v1/kv/${encodeURIComponent(bucket)}?${query}`, async (response) => {
    /** @type {{keys: string[], next: string | null}} */
    const { keys, next } = await response.json();
    if (keys.length === 0) return [html("p", { class: "faint" }, "No key matches.")];
    const items = keys.map((key) =>
      html(
        "li",
        {},
        button(key, () => showValue(bucket, key)),
      ),
    );
    const more = next === null ? [] : [button("Next keys", () => listKeys(bucket, pattern, next))];
    return [html("ul", {}, ...items), ...more];
  });
}

/** Reads the start of a body as text, and leaves the rest unread. @param {Response} response */
async function readPreview(response) {
  const reader = /** @type {NonNullable<Response["body"]>} */ (response.body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let text = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    text += chunk.value;
    if (text.length > MAX_VALUE_CHARACTERS) {
      await reader.cancel();
      return `${text.slice(0, MAX_VALUE_CHARACTERS)}…`;
    }
  }
  return text;
}

/** @param {string} bucket @param {string} key */
function showValue(bucket, key) {
  const path = `v1/kv/${encodeURIComponent(bucket)}/${encodeURIComponent(key)}`;
  load("key-value", path, async (response) => {
    const revision = response.headers.get("etag")?.replaceAll('"', "");
    const expires = response.headers.get("tidings-expires");
    const until = expires ? `, until ${formatTime(expires)}` : "";
    return [
      html("p", { class: "faint" }, html("bdi", {}, key), ` at revision ${revision}${until}`),
      html("pre", {}, await readPreview(response)),
    ];
  });
}

/** @param {string} from The first name of the page. */
export function listSchedules(from = "") {
  const query = new URLSearchParams({ from, limit: PAGE_ROWS });
  load("schedules", `v1/schedules?${query}`, async (response) => {
    /** @type {{schedules: Schedule[], next: string | null}} */
    const { schedules, next } = await response.json();
    const rows = schedules.map(({ name, topic, due, cron, time_zone, user, payload_bytes }) => ({
      cells: [
        name,
        topic,
        formatTime(due),
        cron ? `${cron} in ${time_zone}` : "once",
        user,
        formatBytes(payload_bytes),
      ],
    }));
    const columns = {
      Name: "topic",
      Topic: "topic",
      Due: "",
      Fires: "",
      User: "name",
      Payload: "number",
    };
    const more = next === null ? [] : [button("Next schedules", () => listSchedules(next))];
    return [table(columns, rows, "No schedule is pending."), ...more];
  });
}
