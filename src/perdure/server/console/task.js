// One task's page. All that it shows of the task's progress comes from its state machine, in machine.js.

import { form } from "./forms.js";
import { TaskMachine } from "./machine.js";
import { ago, badge, blank, button, clock, duration, fill, h, heading, loading, refill, spent, sync } from "./parts.js";
import { filesCard, particulars } from "./particulars.js";
import { requestCard } from "./requests.js";
import { call, listen, publish, socket, tell } from "./server.js";
import { message, taskMark, Timeline } from "./timeline.js";

/**
 * @typedef {import("./machine.js").LogEvent} LogEvent
 * @typedef {import("./machine.js").Task} Task
 */

/** @type {Record<string, string>} */
const NOTICES = {
  cancel_timeout: "It has not stopped yet: a call is still running. It is cancelled as soon as that ends.",
  failed: "The stop did not reach the server, so the task goes on. Press Stop again.",
};

/** @param {Task} task */
const open = (task) => tell({ type: "go", path: `/tasks/${task.id}` });

/** @param {string} id @param {AbortSignal} until @param {() => void} changed */
function machineFor(id, until, changed) {
  const machine = new TaskMachine({
    check: () =>
      call("GET", `/tasks/${id}/runtime`).catch((error) => (error.status === 404 ? null : Promise.reject(error))),
    join: (cursors) => socket.send({ type: "join", task: id, ...cursors }),
    leave: () => socket.send({ type: "leave", task: id }),
    cancel: () => call("POST", `/tasks/${id}/cancel`),
    refreshLists: () => tell({ type: "refresh" }),
    publish,
    changed,
    later(callback, ms) {
      const timer = setTimeout(callback, ms);
      return () => clearTimeout(timer);
    },
  });
  listen((news) => {
    if (news.type === "connection") machine.connection(news.isUp);
    if (news.type === "refresh" && news.isFromServer) machine.requestRuntimeCheck("runtime-instability-probe");
    if (!(news.task?.id ?? news.task)?.startsWith(id)) return;
    if (news.task.id && news.task.id !== id) return tell({ type: "go", path: `/tasks/${news.task.id}`, replace: true });
    if (news.type === "snapshot" || news.type === "status") machine.snapshot(news.task);
    if (news.type === "events") machine.logEvents(news.events);
    if (news.type === "chunk")
      machine.streamEvent({ .../** @type {any} */ (news), kind: news.offset ? "chunk" : "start" });
    if (news.type === "thinking") machine.streamEvent({ .../** @type {any} */ (news), kind: "thinking" });
    if (news.type === "problem" && news.status === 404) machine.requestRuntimeCheck("runtime-instability-probe");
  }, until);
  until.addEventListener("abort", () => machine.close());
  machine.connection(socket.isUp);
  return machine;
}

/** The task's events. Above them go the earlier ones that were loaded, its own and those of its ancestors. */
class Conversation {
  element = h("div");
  /** @type {{task: string, events: LogEvent[]}[]} The oldest first. */
  #runs;
  /** @type {Timeline | null} */
  #latest = null;
  #drawn = 0;
  #machine;

  /** @param {string} id @param {TaskMachine} machine @param {AbortSignal} until */
  constructor(id, machine, until) {
    this.#machine = machine;
    this.#runs = [{ task: id, events: [] }];
    listen((news) => news.type === "history" && this.#prepend(news.task, news.events), until);
  }

  update() {
    const { events } = this.#machine;
    if (!this.#latest && events.length) this.#draw();
    else if (events.slice(this.#drawn).some((event) => event.type === "thread_joined") && this.#drawn) this.#draw();
    while (this.#drawn < events.length) this.#latest?.add(events[this.#drawn++]);
  }

  get #earlier() {
    const [{ task, events }] = this.#runs,
      first = events[0] ?? this.#machine.events[0];
    if (first.seq > 1) return { task, before: first.seq };
    // A task that was queued in its thread learns only on joining how much of the one before it there is.
    const own = this.#runs.length === 1 ? [...events, ...this.#machine.events] : events,
      seen = own.find((event) => event.parent_seq)?.parent_seq;
    return seen ? { task: first.parent, before: seen + 1 } : null;
  }

  /** @param {string} task @param {LogEvent[]} events */
  #prepend(task, events) {
    const wanted = this.#latest && this.#earlier;
    if (task !== wanted?.task || events.at(-1)?.seq !== wanted.before - 1) return;
    if (task === this.#runs[0].task) this.#runs[0].events.unshift(...events);
    else this.#runs.unshift({ task, events });
    const fromEnd = document.documentElement.scrollHeight - scrollY;
    this.#draw();
    this.update();
    scrollTo(0, document.documentElement.scrollHeight - fromEnd);
  }

  #draw() {
    const parts = this.#runs.flatMap(({ task, events }, place) => {
      const timeline = (this.#latest = new Timeline((seq) => askToFork(task, seq)));
      events.forEach((event) => timeline.add(event));
      return [timeline.element, place < this.#runs.length - 1 && taskMark("All above is from task ", task)];
    });
    this.#drawn = 0;
    const earlier = this.#earlier,
      load = () => earlier && socket.send({ type: "history", ...earlier });
    fill(this.element, earlier && h("div", "foot", button("Show earlier", load)), ...parts);
    if (this.#runs.reduce((count, run) => count + run.events.length, this.#machine.events.length) < 200) load();
  }
}

/** @param {string} task @param {number} seq */
function askToFork(task, seq) {
  const prompt = h("textarea", {
    rows: 4,
    placeholder: "What to do differently (optional)",
    "aria-label": "New prompt",
  });
  const fork = async () => {
    open(await call("POST", `/tasks/${task}/fork`, { at_seq: seq, prompt: prompt.value.trim() || null }));
    dialog.close();
  };
  const about = h("p", "muted", "A new task goes on from this turn. What has been done since is not undone.");
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog",
    { onclose: () => dialog.remove() },
    form(
      "Fork",
      fork,
      h("h2", {}, "Fork from here"),
      about,
      prompt,
      button("Close", () => dialog.close(), "quiet"),
    ),
  );
  document.body.appendChild(dialog).showModal();
}

/** @param {string} id @param {TaskMachine} machine */
function composerFor(id, machine) {
  const text = h("textarea", { rows: 2, required: true, "aria-label": "Message" });
  const steer = h("input", { type: "checkbox" });
  const element = form(
    "Send",
    async () => {
      const sent = text.value,
        task = await call("POST", `/tasks/${id}/messages`, { text: sent, steer: steer.checked });
      if (text.value === sent) text.value = "";
      if (task.id !== id) return open(task);
      publish(task);
      if (machine.derived.blocksQueuedDispatch) machine.requestRuntimeCheck("queued-message-blocked");
    },
    text,
    h("label", { class: "steer", title: "Deliver it at the next turn, not when the answer ends" }, steer, "Steer"),
  );
  element.classList.add("composer");
  return { element, text, steer };
}

/** @param {Task} task @param {TaskMachine} machine */
function controls(task, { derived, status, stopping }) {
  /** @param {string} label */
  const control = (label) =>
    button(label, async () => publish(await call("POST", `/tasks/${task.id}/${label.toLowerCase()}`)));
  const remove = async () => {
    if (!confirm("Delete this task and its log for good?")) return;
    await call("DELETE", `/tasks/${task.id}`);
    tell({ type: "go", path: "/tasks" });
  };
  const awaitsModel = task.waits_for?.kind === "time" && Boolean(task.waits_for.name);
  return [
    derived.runState === "paused" ? control("Resume") : derived.canCancelTask && control("Pause"),
    ((status === "FAILED" && task.relation !== "child") || awaitsModel) && control("Retry"),
    stopping === "pressed" && h("button", { disabled: true }, "Stopping…"),
    derived.isTerminal && button("Delete", remove, "quiet"),
  ];
}

/** @param {Task} task */
function details(task) {
  /** @type {{title: string, status: string}[]} */
  const steps = task.steps ?? [];
  const done = steps.filter((step) => step.status === "DONE").length;
  const facts = {
    Agent: task.agent,
    Model: task.config?.model ?? task.config?.engine,
    Mode: task.config?.mode,
    User: task.user,
    ...particulars(task),
    Created: ago(task.created_at),
    Took: task.finished_at && duration(Date.parse(task.finished_at) - Date.parse(task.created_at)),
    Wakes: task.wake_at && clock(task.wake_at),
    Usage: spent(task.usage),
    "Unknown calls": task.unknowns,
    Recovered: task.recoveries && `${task.recoveries}×`,
    Retried: task.retries && `${task.retries}×`,
    Parent: task.parent && h("a", { href: `/tasks/${task.parent}` }, task.parent),
    Related: task.config?.delegates?.length && h("a", { href: `/tasks?parent=${task.id}` }, "Its children"),
    Id: h("code", {}, task.id),
  };
  return [
    steps.length > 0 &&
      h(
        "div",
        "card",
        h("h2", {}, `Steps: ${done} of ${steps.length} done`),
        h("progress", { max: steps.length, value: String(done), "aria-label": "Steps done" }),
        h(
          "ol",
          "steps",
          ...steps.map((step) => h("li", {}, h("span", {}, step.title), badge(step.status, step.status.toLowerCase()))),
        ),
      ),
    filesCard(task),
    h(
      "dl",
      "card facts",
      ...Object.entries(facts).flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : [])),
    ),
  ];
}

/** @param {string} id @param {AbortSignal} until @returns {import("./parts.js").View} */
export function taskView(id, until) {
  let frame = 0;
  const machine = machineFor(id, until, () => void (frame ||= setTimeout(render, 16)));
  const conversation = new Conversation(id, machine, until),
    composer = composerFor(id, machine);
  const [head, notice, draft, queue, requests] = ["head", "", "draft", "queue", "stack"].map((name) => h("div", name));
  const thought = h("div", "text"),
    thinking = h("details", { class: "thinking muted", open: true }, h("summary", {}, "Thinking"), thought);
  const aside = h("aside", "stack"),
    element = h("section", {}, loading());
  const body = h(
    "div",
    "columns",
    h("div", "talk", conversation.element, thinking, draft, queue, requests, notice, composer.element),
    aside,
  );

  function render() {
    frame = 0;
    const { task, status, derived, stopping } = machine,
      page = document.documentElement;
    if (status === "DELETED")
      return fill(
        element,
        blank("There is no such task", "It may have been deleted. ", h("a", { href: "/tasks" }, "See the tasks")),
      );
    if (!task) return;
    if (!body.isConnected) fill(element, head, body);
    const isAtEnd = page.scrollHeight - scrollY - innerHeight < 120;
    element.dataset.runState = derived.runState;
    refill(head, [status, stopping, derived.canCancelTask, derived.runState === "paused"], () => [
      heading(
        task.title,
        h("span", { role: "status" }, badge(status)),
        h(
          "div",
          "row",
          ...controls(task, machine),
          derived.canCancelTask && button("Stop", () => machine.stop(), "danger"),
          button("Refresh", () => machine.requestRuntimeCheck("manual-refresh"), "quiet"),
        ),
      ),
    ]);
    const counts = [task.usage, task.recoveries, task.retries, task.unknowns];
    refill(aside, [task.steps, task.finished_at, task.wake_at, task.waits_for, task.files, task.config, counts], () =>
      details(task),
    );
    conversation.update();
    const reasoning = derived.isTerminal ? "" : (machine.draft?.thinking.text ?? ""),
      isAtLastThought = thought.scrollHeight - thought.scrollTop - thought.clientHeight < 40;
    thinking.hidden = !reasoning;
    refill(thought, reasoning, () => [reasoning]);
    if (isAtLastThought) thought.scrollTop = thought.scrollHeight;
    refill(draft, [machine.draft?.text, machine.draft?.state, derived.runState], () => [
      machine.draft?.text
        ? h("div", `message model text ${machine.draft.state}`, machine.draft.text)
        : ["running", "streaming"].includes(derived.runState) && h("div", { class: "working", "aria-hidden": "true" }),
    ]);
    refill(queue, [task.queued, derived.isTerminal], () =>
      (task.queued ?? []).map((/** @type {any} */ it) =>
        message(
          "user queued",
          derived.isTerminal ? "Not delivered" : it.steer ? "Queued, to steer" : "Queued",
          h("div", "text", it.text),
        ),
      ),
    );
    sync(requests, derived.isTerminal ? [] : task.requests, requestCard);
    const text = task.quarantined ? task.error : NOTICES[stopping];
    refill(notice, text ?? "", () => [text && h("p", { class: "notice", role: "alert" }, text)]);
    const canFollowUp = ["COMPLETED", "CANCELLED"].includes(status);
    composer.element.hidden = !derived.canQueueMessage && !canFollowUp;
    composer.text.placeholder = canFollowUp ? "Follow up in a new task" : "Queue a message";
    composer.steer.disabled = canFollowUp;
    if (isAtEnd) scrollTo(0, page.scrollHeight);
  }

  machine.requestRuntimeCheck("task-selected");
  return { element, check: (reason) => machine.requestRuntimeCheck(reason) };
}
