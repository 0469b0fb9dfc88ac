// The dashboard's entry point. It signs the user in, and asks this node for the cluster's overview each second.

import * as auth from "./auth.js";
import { showCluster } from "./cluster.js";
import { forgetGraphs, showGraphs } from "./graphs.js";
import { showIndexes } from "./indexes.js";
import { forgetListings, listKeys, listSchedules } from "./listings.js";
import { byId, html, show } from "./page.js";
import { forgetPlots, showPlots } from "./plots.js";
import { forgetTrial, startTrial, stopTrial } from "./trial.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 3000;
const SIGN_IN_TIMEOUT_MS = 15000;
/** When this node does not respond, the page links to at most this many others. */
const MAX_OTHER_DASHBOARDS = 5;

/** @type {Overview | undefined} */
let lastOverview;
/** Each sign-in and sign-out raises this number, which ends the previous polling loop. */
let pollGeneration = 0;

/** Shows the error banner, or hides it if `message` is empty. @param {string} message @param {Element[]} links */
function showError(message, ...links) {
  byId("trouble").hidden = message === "";
  show("trouble", html("span", {}, message, ...links));
}

/** Shows either the cluster or the sign-in form. @param {boolean} isSignedIn */
function setSignedIn(isSignedIn) {
  for (const id of ["board", "standing", "source", "sign-out"]) byId(id).hidden = !isSignedIn;
  byId("sign-in").hidden = isSignedIn;
}

/** Removes all cluster data from the page, and shows the sign-in form. @param {string} reason */
function askToSignIn(reason) {
  pollGeneration += 1;
  lastOverview = undefined;
  forgetTrial();
  forgetPlots();
  forgetListings();
  forgetGraphs();
  for (const element of document.querySelectorAll("[data-filled]")) element.replaceChildren();
  for (const id of ["trial", "bucket"]) /** @type {HTMLFormElement} */ (byId(id)).reset();
  setSignedIn(false);
  showError(reason);
}

/** Marks the page as stale, and links to other nodes' dashboards. @param {unknown} error */
function showPollFailure(error) {
  const others =
    lastOverview?.nodes.filter((node) => node.name !== lastOverview?.reported_by) ?? [];
  const links = others.flatMap(({ name, vitals }) =>
    vitals?.dashboard ? html("a", { href: vitals.dashboard }, name) : [],
  );
  const problem =
    error instanceof auth.HttpError
      ? error.message
      : `${lastOverview?.reported_by ?? "The node"} does not answer`;
  showError(
    `${problem}. Trying again${links.length ? "; or go to" : "."}`,
    ...links.slice(0, MAX_OTHER_DASHBOARDS),
  );
  byId("board").classList.add("stale");
  byId("standing").textContent = "Unknown";
  byId("standing").className = "faint";
}

/**
 * Fetches and shows the overview until the next sign-in or sign-out.
 * @param {boolean} showsAuthError False for the attempt on page load, which the user did not ask for.
 */
async function pollOverview(showsAuthError = true) {
  pollGeneration += 1;
  const generation = pollGeneration;
  while (generation === pollGeneration) {
    const request = auth.get("v1/overview", AbortSignal.timeout(POLL_TIMEOUT_MS));
    /** @type {Overview | Error} */
    const result = await request.then((response) => response.json()).catch((error) => error);
    if (generation !== pollGeneration) return;
    if (result instanceof auth.HttpError && result.needsSignIn) {
      auth.signOut();
      askToSignIn(showsAuthError || lastOverview ? `Not signed in: ${result.message}` : "");
    } else if (result instanceof Error) {
      showPollFailure(result);
    } else {
      lastOverview = result;
      setSignedIn(true);
      showError("");
      byId("board").classList.remove("stale");
      showCluster(result);
      showPlots(result);
      showIndexes(result);
      showGraphs(result);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

/** @param {string} user If it is empty, the secret is a token. @param {string} secret */
async function signIn(user, secret) {
  try {
    if (user) await auth.usePassword(user, secret, AbortSignal.timeout(SIGN_IN_TIMEOUT_MS));
    else auth.useToken(secret);
    pollOverview();
  } catch (error) {
    const reason = error instanceof auth.HttpError ? error.message : "the node does not answer";
    askToSignIn(`Not signed in: ${reason}`);
  }
}

/**
 * Calls `handler` instead of submitting the form with this id.
 * @param {string} id
 * @param {(field: (name: string) => string, form: HTMLFormElement) => void} handler
 */
function onSubmit(id, handler) {
  const form = /** @type {HTMLFormElement} */ (byId(id));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handler((name) => `${new FormData(form).get(name)}`, form);
  });
}

/** Signs in with the token in the URL, or with an earlier credential unless the user signed out. */
function start() {
  const hasLink = location.hash !== "";
  auth.takeTokenFromUrl();
  if (auth.isSignedOut()) askToSignIn("");
  else pollOverview(hasLink);
}

onSubmit("sign-in", (field, form) => {
  signIn(field("user").trim(), field("secret"));
  form.reset();
});
onSubmit("trial", (field) => startTrial(field("pattern"), field("filter")));
byId("trial-stop").addEventListener("click", stopTrial);
onSubmit("bucket", (field) => listKeys(field("bucket"), field("keys")));
byId("list-schedules").addEventListener("click", () => listSchedules());
byId("certificate").hidden = location.protocol !== "https:";
byId("certificate").addEventListener("click", () => {
  auth.useCertificate();
  pollOverview();
});
byId("sign-out").addEventListener("click", () => {
  auth.signOut();
  askToSignIn("");
});
byId("trouble").addEventListener("click", (event) => {
  if (event.target instanceof HTMLAnchorElement) {
    event.preventDefault();
    auth.moveTo(event.target.href);
  }
});
addEventListener("hashchange", start);
// This also fires when the Back button brings the page out of the browser's cache.
addEventListener("pageshow", start);
