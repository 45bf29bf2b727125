// The small pieces that every view is made of. A string always becomes a text node, and is never parsed as HTML.

import { tell } from "./server.js";

/**
 * @typedef {Node | string | false | null | undefined} Child
 * @typedef {{element: HTMLElement, check?: (reason: import("./machine.js").CheckReason) => void}} View
 */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {string | Record<string, any>} [props] a class, or attributes and listeners
 * @param {Child[]} children
 */
export function h(tag, props = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(typeof props === "string" ? { class: props } : props)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

/** @template {Element} E @param {E} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return element;
}

/** @type {WeakMap<Element, string>} */
const shown = new WeakMap();

/**
 * Rebuilds the element's children only when `facts` have changed, so that focus and selection are kept.
 * @param {Element} element @param {unknown} facts @param {() => Child[]} build
 */
export function refill(element, facts, build) {
  const key = JSON.stringify(facts);
  if (shown.get(element) !== key) fill(element, ...build());
  shown.set(element, key);
}

/**
 * Brings a list up to date without touching the items that stay, since a person may be typing in one.
 * @template {{id: string}} T @param {Element} parent @param {T[]} items @param {(item: T) => HTMLElement} build
 */
export function sync(parent, items, build) {
  const ids = new Set(items.map((item) => item.id));
  for (const child of [...parent.children]) if (!ids.has(child.getAttribute("data-id") ?? "")) child.remove();
  items.forEach((item, place) => {
    const there = parent.children[place];
    if (there?.getAttribute("data-id") !== item.id)
      parent.insertBefore(build(item), there ?? null).dataset.id = item.id;
  });
  while (parent.children.length > items.length) parent.lastElementChild?.remove();
}

/** @param {string} label @param {() => unknown} action */
export function button(label, action, kind = "") {
  const element = h("button", { type: "button", class: kind }, label);
  element.onclick = () => press(element, action);
  return element;
}

/** Disables a button while its action runs. @param {HTMLButtonElement} element @param {() => unknown} action */
export async function press(element, action) {
  element.disabled = true;
  await attempt(action);
  element.disabled = false;
}

/** Runs an action. A failure is shown in a toast, and the view is checked again. @param {() => unknown} action */
export async function attempt(action) {
  try {
    await action();
  } catch (error) {
    const toast = h("div", "toast", /** @type {Error} */ (error).message);
    document.getElementById("toasts")?.replaceChildren(toast);
    setTimeout(() => toast.remove(), 8000);
    tell({ type: "recheck" });
  }
}

/** @type {Record<string, string>} */
const LABELS = { WAITING_USER: "Needs you", NOT_STARTED: "Not started", CANCELLING: "Stopping", PENDING: "Queued" };

/** @param {string} status */
export function badge(status, label = LABELS[status] ?? status[0] + status.slice(1).toLowerCase()) {
  return h("span", { class: "badge", "data-status": status }, label);
}

/** @param {string} href @param {string} text */
export const link = (href, text) => h("a", { href }, text);
/** @param {string} title @param {Child[]} text */
export const blank = (title, ...text) => h("div", "blank", h("h2", {}, title), h("p", {}, ...text));
export const loading = () => h("div", { class: "blank loading", role: "status" }, "Loading…");
/** @param {Error} error */
export const failure = (error) =>
  blank(
    "This could not be loaded",
    error.message,
    " ",
    button("Try again", () => tell({ type: "recheck" })),
  );
/** @param {string} title @param {Child[]} rest */
export const heading = (title, ...rest) => h("header", "row heading", h("h1", { tabindex: "-1" }, title), ...rest);

/** @param {number} ms */
export function duration(ms) {
  for (const [unit, length] of /** @type {const} */ ([
    ["d", 864e5],
    ["h", 36e5],
    ["min", 6e4],
  ])) {
    if (ms >= length) return `${Math.round(ms / length)} ${unit}`;
  }
  return ms >= 1000 ? `${(ms / 1000).toFixed(ms < 1e4 ? 1 : 0)} s` : `${Math.round(ms)} ms`;
}

/** @param {string} at */
export const clock = (at) => new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** @param {string} at */
export function relative(at) {
  const ms = Date.now() - Date.parse(at);
  return ms < 6e4 ? "just now" : `${duration(ms)} ago`;
}

/** @param {string} at */
export const ago = (at) => h("time", { datetime: at, title: clock(at) }, relative(at));

/** @param {{input_tokens: number, output_tokens: number, cost_usd: number | null}} usage */
export function spent(usage) {
  const tokens = new Intl.NumberFormat("en", { notation: "compact" }).format(usage.input_tokens + usage.output_tokens);
  return `${tokens} tokens${usage.cost_usd ? ` · $${usage.cost_usd.toFixed(usage.cost_usd < 0.1 ? 4 : 2)}` : ""}`;
}

/** Spells out the characters that would hide or reorder what a person approves. @param {string} text */
export function visible(text) {
  const hidden = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069]/g;
  return text.replaceAll("\r\n", "\n").replace(hidden, (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
