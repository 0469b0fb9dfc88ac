// The administrator's credential. A token lasts as long as the tab, and a password as long as the page.

const KEY = "tidings-token";

let authorization = "";

/** A request that the node has answered with an error. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.needsSignIn = status === 401 || status === 403;
  }
}

/** Takes up the token of a link, or that of this tab. */
export function resume() {
  const token =
    new URLSearchParams(location.hash.slice(1)).get("token") ?? sessionStorage.getItem(KEY);
  history.replaceState(null, "", location.pathname);
  if (token) signIn("", token);
}

/** @param {string} user With none, the secret is a token. @param {string} secret */
export function signIn(user, secret) {
  signOut();
  if (user) {
    const bytes = new TextEncoder().encode(`${user}:${secret}`);
    authorization = `Basic ${btoa(String.fromCharCode(...bytes))}`;
  } else {
    authorization = `Bearer ${encodeURIComponent(secret.trim())}`;
    sessionStorage.setItem(KEY, secret);
  }
}

export function signOut() {
  authorization = "";
  sessionStorage.removeItem(KEY);
}

export function hasCredential() {
  return authorization !== "";
}

/** @param {string} dashboard Another node's. */
export function linkTo(dashboard) {
  const token = sessionStorage.getItem(KEY);
  return token ? `${dashboard}#${new URLSearchParams({ token })}` : dashboard;
}

/** @param {string} path @param {AbortSignal} signal  */
export async function get(path, signal) {
  // Without a credential of its own, the browser's client certificate may serve.
  // Without this header a 401 would also make the browser ask for a password.
  const headers = { "x-requested-with": "fetch", ...(authorization ? { authorization } : {}) };
  const response = await fetch(path, { signal, headers });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  return response;
}
