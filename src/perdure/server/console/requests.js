// The card that shows a request in full, with the buttons that decide it.

import { ago, button, clock, h, link, visible } from "./parts.js";
import { call, publish } from "./server.js";

/** @type {Record<string, string>} */
const TITLES = {
  approval: "Approval",
  question: "Question",
  plan: "Plan",
  spec: "Spec",
  unknown_outcome: "Unknown outcome",
  recovery: "Interrupted",
};

/** @param {{kind: string, options: string[], [field: string]: any}} request */
export function requestCard(request) {
  const { kind, options } = request;
  const hint = { question: "Your answer", plan: "What to change", spec: "What to change" }[kind];
  const note = h("input", { placeholder: hint ?? "A note (optional)", "aria-label": hint ?? "Note" });

  /** @param {string} label @param {string} decision @param {string} [style] @param {string} [text] */
  function choice(label, decision, style, text) {
    return button(
      label,
      async () => {
        if (decision === "answer" && !(text ?? note.value).trim()) return note.focus();
        publish(
          await call("POST", `/tasks/${request.task}/requests/${request.id}`, { decision, text: text ?? note.value }),
        );
      },
      style,
    );
  }

  const offered = options.map((option, place) => {
    const label = kind === "recovery" ? option[0].toUpperCase() + option.slice(1) : option;
    return choice(label, "answer", kind === "recovery" && !place ? "primary" : "", option);
  });
  const answer = choice(kind === "question" ? "Answer" : "Ask for changes", "answer");
  note.onkeydown = (event) => void (event.key === "Enter" && !event.isComposing && hint && answer.click());
  const verdicts = [choice("Approve", "approve", "primary"), choice("Reject", "reject", "danger"), note];
  const ways = {
    approval: verdicts,
    question: [note, answer, choice("Decline", "reject", "quiet")],
    unknown_outcome: [choice("It happened", "happened"), choice("It did not", "not_happened"), note],
    recovery: [],
  }[kind] ?? [...verdicts, answer];

  const values = ["approval", "unknown_outcome"].includes(kind) ? Object.entries(request.arguments ?? {}) : [];
  return h(
    "article",
    { class: "card stack request", "data-kind": kind, "aria-label": TITLES[kind] },
    h(
      "header",
      "row",
      h("span", "kind", TITLES[kind] ?? kind),
      request.title && link(`/tasks/${request.task}`, request.title),
      h("span", "muted", request.agent && `${request.agent} · `, ago(request.created_at)),
    ),
    h("p", "text", visible(request.text)),
    values.length > 0 &&
      h(
        "dl",
        "arguments",
        ...values.flatMap(([name, value]) => [
          h("dt", {}, visible(name)),
          h("dd", {}, visible(typeof value === "string" && value ? value : JSON.stringify(value, null, 2))),
        ]),
      ),
    request.expires_at && h("p", "muted", `It is refused if nobody decides by ${clock(request.expires_at)}.`),
    offered.length > 0 && h("div", "row", ...offered),
    ways.length > 0 && h("div", "row", ...ways),
  );
}
