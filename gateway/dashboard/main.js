// Signs in, and asks this node for the cluster's overview each second.

import { showCluster } from "./cluster.js";
import { byId, html, show } from "./page.js";
import { showPlots } from "./plots.js";
import { get, hasCredential, linkTo, Refusal, resume, signIn, signOut } from "./session.js";
import { startTrial, stopTrial } from "./trial.js";

const EVERY_MS = 1000;
const PATIENCE_MS = 4000;
const MOST_OFFERED = 5;

/** @type {Overview | undefined} */
let last;
/** Each sign-in and sign-out ends the watch that came before. */
let watchNumber = 0;

/** @param {string} message @param {Element[]} links */
function complain(message, ...links) {
  byId("trouble").hidden = message === "";
  show("trouble", html("span", {}, message, ...links));
}

/** @param {boolean} isSignedIn */
function arrange(isSignedIn) {
  for (const id of ["board", "standing", "source", "sign-out"]) byId(id).hidden = !isSignedIn;
  byId("sign-in").hidden = isSignedIn;
}

/** @param {string} why */
function askToSignIn(why) {
  watchNumber += 1;
  signOut();
  stopTrial();
  arrange(false);
  complain(why);
}

/** @param {unknown} error */
function showTrouble(error) {
  const others = last?.nodes.filter((node) => node.name !== last?.reported_by) ?? [];
  const links = others.flatMap(({ name, vitals }) =>
    vitals?.dashboard ? html("a", { href: linkTo(vitals.dashboard) }, name) : [],
  );
  const problem =
    error instanceof Refusal ? error.message : `${last?.reported_by ?? "The node"} does not answer`;
  complain(
    `${problem}. Trying again${links.length ? "; or go to" : "."}`,
    ...links.slice(0, MOST_OFFERED),
  );
  byId("board").classList.add("stale");
  byId("standing").hidden = true;
}

async function watch() {
  watchNumber += 1;
  for (
    const own = watchNumber;
    own === watchNumber;
    await new Promise((wake) => setTimeout(wake, EVERY_MS))
  ) {
    const asked = get("v1/overview", AbortSignal.timeout(PATIENCE_MS));
    /** @type {Overview | Error} */
    const answer = await asked.then((response) => response.json()).catch((error) => error);
    if (own !== watchNumber) return;
    if (answer instanceof Refusal && answer.needsSignIn) {
      askToSignIn(hasCredential() ? `Not signed in: ${answer.message}` : "");
    } else if (answer instanceof Error) {
      showTrouble(answer);
    } else {
      last = answer;
      arrange(true);
      complain("");
      byId("board").classList.remove("stale");
      showCluster(answer);
      showPlots(answer);
    }
  }
}

/** @param {string} id @param {(field: (name: string) => string, form: HTMLFormElement) => void} act */
function onSubmit(id, act) {
  const form = /** @type {HTMLFormElement} */ (byId(id));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act((name) => `${new FormData(form).get(name)}`, form);
  });
}

function start() {
  resume();
  watch();
}

onSubmit("sign-in", (field, form) => {
  signIn(field("user").trim(), field("secret"));
  form.reset();
  watch();
});
onSubmit("trial", (field) => startTrial(field("pattern"), field("filter")));
byId("trial-stop").addEventListener("click", stopTrial);
byId("sign-out").addEventListener("click", () => askToSignIn(""));
addEventListener("hashchange", start);
start();
