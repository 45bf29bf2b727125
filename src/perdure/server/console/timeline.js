// Consecutive events of one task's log, shown as a conversation. Each is drawn once, when it is added.

import { badge, button, clock, duration, fill, h, link, visible } from "./parts.js";

/** @typedef {import("./machine.js").LogEvent} LogEvent */

/** @type {Record<string, string>} */
const MOVES = {
  retry: "trying again",
  park: "waiting for it",
  fallback: "using the fallback model",
  compact: "shortening the context",
};
/** @type {Record<string, string>} */
const STAGES = {
  draft: "Planning",
  redraft: "Planning again",
  review: "Reviewing the answer",
  check: "Checking the acceptance criteria",
  rework: "Reworking",
  summary: "Summary",
};
/** @type {Record<string, string>} */
const DECISIONS = {
  approve: "Approved",
  reject: "Rejected",
  answer: "Answered",
  happened: "Confirmed as happened",
  not_happened: "Confirmed as not happened",
  expired: "Refused, since its deadline passed",
};
/** @type {Record<string, string>} */
const NOTES = {
  loop: "The model went in circles, and was told to change course",
  output: "The answer did not fit the output type, and the model was told why",
};

/** @param {LogEvent} event */
const by = (event) => (event.by ? ` by ${event.by}` : "");

/** @type {Record<string, ((event: LogEvent) => [tone: string, text: string | false]) | undefined>} */
const MARKS = {
  recovered: () => ["warn", "Its worker was lost. The task was recovered from its log."],
  retry_started: (event) => ["warn", event.wake_at ? `Retrying by itself at ${clock(event.wake_at)}` : "Retried"],
  retry_requested: (event) => ["", `Told to try now${by(event)}`],
  failure_handled: (event) => [
    "warn",
    event.move in MOVES && `${event.error.replace(/\.$/, "")}; ${MOVES[event.move]}`,
  ],
  context_compressed: (event) => ["", `Context compacted: ${event.count} earlier turns (${event.level})`],
  note_added: (event) =>
    event.kind in NOTES ? ["warn", NOTES[event.kind]] : ["", event.text.includes("was paused") && "Resumed"],
  thread_joined: () => ["", "The tasks before it in its thread have ended"],
  settings_changed: (event) => ["", `Settings changed${by(event)}`],
  outcome_settled: (event) => ["", `Call ${event.operation}: ${DECISIONS[event.decision].toLowerCase()}${by(event)}`],
  warning: (event) => ["warn", event.text],
  parked: (event) => ["", `Waiting${event.wake_at ? ` until ${clock(event.wake_at)}` : ""}: ${event.why}`],
  paused: () => ["", "Paused"],
  cancelling: (event) => ["", `Stop requested${by(event)}`],
  cancelled: (event) =>
    event.unconfirmed ? ["warn", "Cancelled, but nobody saw its last work end"] : ["", "Cancelled"],
  error: (event) => ["bad", `Failed (${event.reason}): ${event.error}`],
  request_settled: (event) => ["", `${DECISIONS[event.decision]}${by(event)}${event.text ? `: ${event.text}` : ""}`],
  step_finished: (event) => [
    "warn",
    event.outcome !== "DONE" && `Step ${event.step} ${event.outcome.toLowerCase()}. ${event.text}`,
  ],
};

/** @param {string} kind @param {string} label @param {import("./parts.js").Child[]} content */
export const message = (kind, label, ...content) => h("div", `message ${kind}`, h("div", "who", label), ...content);
/** @param {string} text @param {string} task */
export const taskMark = (text, task) => h("div", "mark muted", text, link(`/tasks/${task}`, task));

export class Timeline {
  element = h("div", "timeline");
  /** @type {Map<string, {status: HTMLElement, took: HTMLElement, output: HTMLElement, startedAt?: number, isOver?: boolean}>} */
  #calls = new Map();
  /** @type {Map<number, string>} */
  #queued = new Map();
  #forkSeq = { at: 0 }; // the seq at which the latest turn ends; each of its tool results moves it on
  #lastText = "";
  #onFork;

  /** @param {(seq: number) => unknown} onFork */
  constructor(onFork) {
    this.#onFork = onFork;
  }

  /** @param {LogEvent} event */
  add(event) {
    this.#updateCall(event);
    const [tone, text] = MARKS[event.type]?.(event) ?? [];
    const item = text ? h("div", { class: `mark muted ${tone}`, title: clock(event.at) }, text) : this.#item(event);
    if (item) this.element.append(item);
    if (event.status === "CANCELLED") {
      for (const row of this.#calls.values()) if (!row.isOver) fill(row.status, badge("NOT_STARTED", "Not run"));
    }
  }

  /** @param {LogEvent} event */
  #item(event) {
    switch (event.type) {
      case "task_created":
        return event.prompt && message("user", event.user ?? "You", h("div", "text", event.prompt));
      case "message_queued":
        return void this.#queued.set(event.message, event.text);
      case "message_delivered":
        return message("user", "Message", h("div", "text", this.#queued.get(event.message) ?? "(sent earlier)"));
      case "reply_interrupted":
        return message("model", "Interrupted", h("div", "text muted", event.text));
      case "stage_started":
        return event.stage in STAGES && h("h2", "stage muted", STAGES[event.stage]);
      case "step_started":
        return h("h2", "stage muted", event.text.split("\n")[0].replace(/^\[STEP (\d+)\]/, "Step $1:"));
      case "model_replied":
        return this.#turn(event);
      case "tool_call_added":
        return h("div", "message model", h("div", "calls", this.#call(event.call)));
      case "child_started":
        return taskMark("Started task ", event.child);
      case "completed": {
        const isPlain = typeof event.result === "string";
        const text = isPlain ? event.result : JSON.stringify(event.result, null, 2);
        return (
          text !== this.#lastText && message("model", "Result", isPlain ? h("div", "text", text) : h("pre", {}, text))
        );
      }
    }
  }

  /** @param {LogEvent} event */
  #turn(event) {
    const text = event.text.trim() && h("div", event.html ? "markdown" : "text", event.text);
    if (text && event.html) {
      text.innerHTML = event.html; // rendered by the server, with raw HTML and images off
      for (const link of text.querySelectorAll("a"))
        Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    }
    this.#lastText = event.text;
    const point = (this.#forkSeq = { at: event.seq });
    const calls = event.calls.map((/** @type {any} */ call) => this.#call(call));
    const batch =
      calls.length > 0 &&
      h("div", "calls", calls.length > 1 && h("div", "batch", `Batch of ${calls.length}`), ...calls);
    return h(
      "div",
      "message model",
      text,
      batch,
      button("Fork", () => this.#onFork(point.at), "quiet fork"),
    );
  }

  /** @param {{operation: string, tool: string, arguments: string}} call */
  #call(call) {
    const row = { status: h("span", {}, badge("NOT_STARTED")), took: h("span", "muted"), output: h("pre", "output") };
    this.#calls.set(call.operation, row);
    const summary = h(
      "summary",
      {},
      h("b", {}, call.tool),
      h("code", {}, visible(call.arguments.slice(0, 200))),
      row.took,
      row.status,
    );
    return h("details", "call", summary, h("pre", {}, visible(call.arguments)), row.output);
  }

  /** @param {LogEvent} event */
  #updateCall(event) {
    const row = this.#calls.get(event.operation);
    if (!row) return;
    if (event.type === "request_opened") fill(row.status, badge("WAITING_USER"));
    if (event.type === "tool_call_interrupted") fill(row.status, badge("UNKNOWN", "Interrupted"));
    if (event.type === "tool_call_started" || event.type === "child_started") {
      row.startedAt = Date.parse(event.at);
      fill(row.status, badge("RUNNING"));
    }
    if (event.type === "tool_call_finished") {
      row.isOver = true;
      fill(row.status, badge(event.outcome));
      const took = row.startedAt ? duration(Date.parse(event.at) - row.startedAt) : "";
      const notRun = event.reconciled ? "its hook found it done" : event.same_as && `the same as ${event.same_as}`;
      fill(row.took, notRun || took);
      fill(row.output, visible(event.output));
      if (!event.late) this.#forkSeq.at = event.seq;
    }
  }
}
