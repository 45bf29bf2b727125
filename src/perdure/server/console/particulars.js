// What an application gave a task, and what the task waits for.

import { h, link, visible } from "./parts.js";

/** @typedef {import("./machine.js").Task} Task */

/** @type {Record<string, ((name: string) => "" | import("./parts.js").Child[]) | undefined>} */
const AWAITED = {
  time: (name) => name && [`The model ${name}, which is unavailable`],
  signal: (name) => [`The signal ${name}`],
  effect: (name) => [`Another call of ${name} with the same effect`],
  thread: (name) => ["Task ", link(`/tasks/${name}`, name), " of its thread"],
  children: (name) => (name ? ["Its child ", link(`/tasks/${name}`, name)] : ["Its children"]),
};

/** Facts by their names. A wait for a person shows as its request, and a sleep as its time. @param {Task} task */
export function particulars({ id, thread, context, waits_for }) {
  const awaited = AWAITED[waits_for?.kind]?.(waits_for.name);
  return {
    Thread: thread !== id && thread,
    Context: Object.keys(context).length > 0 && h("pre", {}, visible(JSON.stringify(context, null, 1))),
    "Waits for": awaited && h("span", {}, ...awaited),
  };
}

/** The browser fetches each with the console's cookie, which holds the token. @param {Task} task */
export function filesCard(task) {
  /** @param {{id: string, name: string | null, media_type: string}} file */
  const item = ({ id, name, media_type }) => {
    const href = `/v1/tasks/${task.id}/files/${id}`;
    const picture = /^image\/(png|jpeg|gif|webp)$/.test(media_type) && h("img", { src: href, loading: "lazy" });
    if (picture) picture.alt = "";
    return h("a", { href, target: "_blank" }, picture, name ?? media_type);
  };
  return task.files.length > 0 && h("div", "card files", h("h2", {}, "Files"), ...task.files.map(item));
}
