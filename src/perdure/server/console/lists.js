// The views that list things: what needs a person, the tasks and the workers.

import { ago, badge, blank, button, failure, fill, h, heading, link, loading, refill, spent, sync } from "./parts.js";
import { requestCard } from "./requests.js";
import { call, list, listen, serially } from "./server.js";

/** @typedef {import("./parts.js").View} View */

const PAGE = 50;
const FILTERS = {
  All: "",
  Active: "pending,planning,running,retrying,recovering,cancelling",
  Waiting: "waiting_user,paused",
  Completed: "completed",
  Failed: "failed",
  Cancelled: "cancelled",
};

/**
 * Loads a list now and again at every change, so that filtering and ordering are done only by the server.
 * @param {string} path @param {(items: any[]) => void} show @param {() => HTMLElement} empty @param {AbortSignal} until
 */
function liveList(path, show, empty, until, query = new URLSearchParams()) {
  let count = PAGE;
  const foot = h("div", "foot", loading());
  const reload = serially(
    async () => {
      const { items, next } = await list(path, Object.fromEntries(query), count);
      show(items);
      refill(foot, [items.length > 0, next, String(query)], () => [
        !items.length && empty(),
        next && button("Show more", () => ((count += PAGE), reload())),
      ]);
    },
    (error) => refill(foot, error.message, () => [failure(error)]),
  );
  listen((news) => ["status", "refresh"].includes(news.type) && reload(), until);
  reload();
  return { foot, reload };
}

/** @param {AbortSignal} until @returns {View} */
export function inboxView(until) {
  const cards = h("div", "stack");
  const empty = () =>
    blank("Nothing needs you", "Approvals, questions and plans arrive here. ", link("/tasks", "See the tasks"));
  const { foot } = liveList("/inbox", (items) => sync(cards, items, requestCard), empty, until);
  return { element: h("section", "narrow", heading("Inbox"), cards, foot) };
}

/** @param {AbortSignal} until @returns {View} */
export function tasksView(until) {
  const query = new URLSearchParams(location.search);
  const rows = h("div", "card rows");
  /** @param {any[]} items */
  function show(items) {
    sync(rows, items, (task) => h("a", { class: "task", href: `/tasks/${task.id}` }));
    items.forEach((task, place) =>
      refill(rows.children[place], [task.seq, task.quarantined], () => [
        task.quarantined ? badge("FAILED", "Quarantined") : badge(task.status),
        h(
          "span",
          "title",
          task.title,
          task.unknowns > 0 && h("small", {}, `${task.unknowns} unknown`),
          task.relation && h("small", {}, task.relation.replace("_", "-")),
          task.reason && h("small", {}, task.reason),
        ),
        h("span", "muted", [task.agent, task.user].filter(Boolean).join(" · ")),
        h("span", "muted wide", spent(task.usage)),
        h("span", "muted end", ago(task.created_at)),
      ]),
    );
  }
  const empty = () =>
    query.size
      ? blank("No task matches", "Try another filter, or other words.")
      : blank("No tasks yet", link("/new", "Start the first one"));
  const { foot, reload } = liveList("/tasks", show, empty, until, query);

  /** @param {string} name @param {string} value */
  function set(name, value) {
    value ? query.set(name, value) : query.delete(name);
    history.replaceState(null, "", `/tasks${query.size ? "?" : ""}${query}`);
    reload();
  }
  const filters = Object.entries(FILTERS).map(([label, value]) =>
    h(
      "label",
      {},
      h("input", {
        type: "radio",
        name: "status",
        checked: (query.get("status") ?? "") === value,
        onchange: () => set("status", value),
      }),
      label,
    ),
  );
  const agents = h(
    "select",
    { "aria-label": "Agent", onchange: () => set("agent", agents.value) },
    h("option", { value: true }, "All agents"),
  );
  call("GET", "/agents").then(
    ({ items }) => {
      for (const { name } of items) agents.append(h("option", { selected: name === query.get("agent") }, name));
    },
    () => {},
  );
  const search = h("input", {
    type: "search",
    placeholder: "Search titles",
    "aria-label": "Search",
    value: query.get("search"),
    maxlength: 200,
  });
  search.oninput = () => set("search", search.value.trim());
  const tools = h(
    "div",
    "row tools",
    h("div", { class: "row tabs", role: "radiogroup", "aria-label": "Status" }, ...filters),
    agents,
    search,
  );
  return {
    element: h(
      "section",
      {},
      heading("Tasks", h("a", { href: "/new", class: "button primary" }, "New task")),
      tools,
      rows,
      foot,
    ),
  };
}

/** @param {AbortSignal} until @returns {View} */
export function workersView(until) {
  const rows = h("div", "card rows");
  /** @param {any[]} items */
  const show = (items) =>
    void fill(
      rows,
      ...items.map((worker) =>
        h(
          "div",
          "task",
          worker.alive ? badge("COMPLETED", "Alive") : badge("FAILED", "Lost"),
          h(
            "span",
            "title",
            `${worker.host}, process ${worker.pid}`,
            h("small", {}, worker.agents.join(", ") || "attached to one task"),
          ),
          h("span", "muted", `${worker.tasks} of ${worker.concurrency} slots in use`),
          h("span", "muted wide", "started ", ago(worker.started_at)),
          h("span", "muted end", "beat ", ago(worker.beat_at)),
        ),
      ),
    );
  const empty = () => blank("No worker is running", "Tasks wait until one starts: ", h("code", {}, "perdure worker"));
  const { foot, reload } = liveList("/workers", show, empty, until);
  const timer = setInterval(reload, 3000);
  until.addEventListener("abort", () => clearInterval(timer));
  return { element: h("section", {}, heading("Workers"), rows, foot) };
}
