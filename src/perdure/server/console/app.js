// The entry point: it signs in, shows the view for the URL, and rechecks that view whenever it may be out of date.

import { newTaskView, signInView } from "./forms.js";
import { inboxView, tasksView, workersView } from "./lists.js";
import { attempt, failure, fill, relative } from "./parts.js";
import { call, listen, serially, socket, tell } from "./server.js";
import { taskView } from "./task.js";

/** @typedef {import("./parts.js").View} View */

const REFRESH_MS = 30000; // the socket does not announce deleted tasks, so lists are also reloaded on a timer

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {Record<string, (until: AbortSignal) => View>} */
const VIEWS = { "/": inboxView, "/tasks": tasksView, "/new": newTaskView, "/workers": workersView };

/** @type {View | null} */
let view = null;
let leaving = new AbortController();

/** @param {(until: AbortSignal) => View} make */
function show(make) {
  leaving.abort();
  leaving = new AbortController();
  view = make(leaving.signal);
  fill(byId("main"), view.element);
  scrollTo(0, 0);
  view.element.querySelector("h1")?.focus();
}

function route() {
  const path = location.pathname,
    id = path.split("/")[2];
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === (id ? "/tasks" : path) ? "page" : null;
  }
  if (document.body.dataset.session === "in") show(id ? (until) => taskView(id.toLowerCase(), until) : VIEWS[path]);
}

/** @param {string} [token] */
async function signIn(token) {
  fill(byId("user"), (await call("POST", "/session", undefined, token)).user);
  document.body.dataset.session = "in";
  route();
  socket.connect();
}

async function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token") ?? undefined;
  history.replaceState(null, "", location.pathname + location.search);
  await signIn(token).catch((error) => error.status !== 401 && show(() => ({ element: failure(error), check: start })));
}

/** @param {import("./machine.js").CheckReason} reason */
function recheck(reason) {
  if (document.body.dataset.session === "in") socket.verify();
  if (view?.check) view.check(reason);
  else tell({ type: "refresh" });
}

const countInbox = serially(
  async () => {
    const { items, next } = await call("GET", "/inbox");
    const label = items.length ? `${items.length}${next ? "+" : ""}` : "";
    fill(byId("count"), label);
    document.title = `${label && `(${label}) `}Perdure`;
  },
  () => {},
);

listen((news) => {
  if (news.type === "status" || news.type === "refresh") countInbox();
  if (news.type === "recheck") recheck("manual-refresh");
  if (news.type === "connection") {
    byId("offline").hidden = news.isUp;
    if (news.isAgain) recheck("websocket-reconnect");
    if (!news.isUp && document.body.dataset.session === "in") countInbox(); // a revoked token gets a 401 here
  }
  if (news.type === "go") {
    history[news.replace ? "replaceState" : "pushState"](null, "", news.path);
    route();
  }
  if (news.type === "signed-out" && document.body.dataset.session !== "out") {
    document.body.dataset.session = "out";
    socket.drop();
    show(() => signInView(signIn));
  }
});

addEventListener("click", (event) => {
  const link = event.target instanceof Element && event.target.closest("a[href^='/']:not([target])");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  tell({ type: "go", path: link.getAttribute("href") });
});
addEventListener("popstate", () => (location.hash.includes("token=") ? start() : route()));
addEventListener("online", () => recheck("network-online"));
addEventListener("offline", () => socket.drop());
document.addEventListener("visibilitychange", () => document.hidden || recheck("page-visible"));
byId("sign-out").onclick = () => attempt(() => call("DELETE", "/session").then(() => location.reload()));
setInterval(() => {
  for (const time of document.querySelectorAll("time")) fill(time, relative(time.dateTime));
  if (!document.hidden && socket.isUp) tell({ type: "refresh", isFromServer: true });
}, REFRESH_MS);
start();
