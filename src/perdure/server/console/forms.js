// Signing in, and starting a task.

import { failure, fill, h, heading, loading, press } from "./parts.js";
import { call, listen, tell } from "./server.js";

/** @typedef {import("./parts.js").View} View */

/** @param {string} label @param {HTMLElement} control */
const field = (label, control) => h("label", "field", h("span", {}, label), control);

/** @param {string} label @param {() => Promise<void>} action @param {import("./parts.js").Child[]} children */
export function form(label, action, ...children) {
  const submit = h("button", "primary", label);
  const element = h("form", "card stack form", ...children, submit);
  element.onsubmit = (event) => {
    event.preventDefault();
    if (!submit.disabled) press(submit, action);
  };
  element.onkeydown = (event) =>
    void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && element.requestSubmit());
  return element;
}

/** @param {(token: string) => Promise<void>} signIn @returns {View} */
export function signInView(signIn) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password", pattern: "[ -~]+" });
  const hint = h("p", "muted", "Open the link that ", h("code", {}, "perdure serve"), " printed, or paste a token.");
  return {
    element: h(
      "section",
      "small",
      heading("Sign in"),
      form("Sign in", () => signIn(token.value.trim()), hint, field("Token", token)),
    ),
  };
}

/** @param {AbortSignal} until @returns {View} */
export function newTaskView(until) {
  const body = h("div", {}, loading());
  // An idempotency key: if the server's answer is lost, pressing Start again gives the same task.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");

  /** @param {any[]} agents */
  function show(agents) {
    const agent = h("select", {}, ...agents.map(({ name }) => h("option", {}, name)));
    const mode = h("select", {}, ...["build", "plan", "spec", "reflect"].map((name) => h("option", {}, name)));
    const about = h("p", "muted");
    const prompt = h("textarea", { rows: 7, required: true, placeholder: "What should be done?" });
    const describe = () => {
      const chosen = agents[agent.selectedIndex];
      [mode.value, mode.disabled] = [chosen.mode, chosen.engine !== "orchestrator"];
      fill(about, `${chosen.model ?? chosen.engine}${chosen.tools.length ? ", with " : ""}${chosen.tools.join(", ")}`);
    };
    agent.onchange = describe;
    describe();
    const start = async () => {
      const task = await call("POST", "/tasks", { agent: agent.value, mode: mode.value, prompt: prompt.value, key });
      tell({ type: "go", path: `/tasks/${task.id}` });
    };
    const choices = h("div", "row", field("Agent", agent), field("Mode", mode));
    fill(body, form("Start", start, choices, about, field("Task", prompt)));
    prompt.focus();
  }

  const load = () =>
    call("GET", "/agents").then(
      ({ items }) => show(items),
      (error) => fill(body, failure(error)),
    );
  listen((news) => news.type === "refresh" && !body.querySelector("form, .loading") && load(), until);
  load();
  return { element: h("section", "narrow", heading("New task"), body) };
}
