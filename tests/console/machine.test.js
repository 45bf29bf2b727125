import assert from "node:assert/strict";
import test from "node:test";

import { CHECK_REASONS, classify, PROBE_MS, TaskMachine } from "../../src/perdure/server/console/machine.js";

const turn = () => new Promise(setImmediate);

/** A server with one task, and a network between it and a machine that delivers only when it is told to. */
class World {
  log = [];
  stream = null;
  room = null;
  wire = [];
  timers = new Set();
  joins = 0;
  refreshes = 0;

  constructor() {
    this.append("task_created", "PENDING");
    this.machine = new TaskMachine({
      check: async () => this.check(),
      join: (cursors) => this.join(cursors),
      leave: () => (this.room = null),
      cancel: () => this.cancel(),
      publish: (task) => this.machine.snapshot(task),
      refreshLists: () => this.refreshes++,
      changed() {},
      later: (callback, ms) => {
        assert.equal(ms, PROBE_MS);
        this.timers.add(callback);
        return () => this.timers.delete(callback);
      },
    });
    this.machine.connection(true);
  }

  get task() {
    const { seq, status } = this.log.at(-1);
    return { id: "t", seq, status, requests: status === "WAITING_USER" ? [{}] : [], steps: [] };
  }

  check() {
    const stream = this.stream && { id: this.stream.id, cursor: this.stream.points.length };
    return { status: this.task.status, seq: this.task.seq, asking: this.task.requests.length > 0, stream };
  }

  append(type, status = this.task.status) {
    if (["model_replied", "failure_handled", "reply_interrupted"].includes(type)) this.stream = null;
    this.log.push({ seq: this.log.length + 1, type, status });
    const task = this.task;
    this.wire.push(() => this.machine.snapshot(task));
    this.push();
  }

  say(text) {
    (this.stream ??= { id: this.log.length, points: [] }).points.push(...text);
    this.push();
  }

  join({ after = 0, stream, offset }) {
    this.joins++;
    this.room = { after, stream, offset };
    const task = this.task;
    this.wire.push(() => this.machine.snapshot(task));
    this.push();
  }

  push() {
    const { room, stream } = this;
    if (!room) return;
    for (const event of this.log.slice(room.after)) this.wire.push(() => this.machine.logEvents([event]));
    room.after = this.log.length;
    if (!stream) return;
    const offset = room.stream === stream.id ? room.offset : 0;
    const chunk = {
      kind: offset ? "chunk" : "start",
      stream: stream.id,
      offset,
      text: stream.points.slice(offset).join(""),
    };
    this.wire.push(() => this.machine.streamEvent(chunk));
    Object.assign(room, { stream: stream.id, offset: stream.points.length });
  }

  async settle() {
    for (await turn(); this.wire.length; await turn()) this.wire.shift()();
  }

  async probe() {
    for (const callback of [...this.timers]) this.timers.delete(callback) && callback();
    await this.settle();
  }

  async opened() {
    this.append("running", "RUNNING");
    await this.machine.requestRuntimeCheck("task-selected");
    await this.settle();
    return this;
  }
}

function seeded(seed) {
  return (below) => Math.floor(((seed = (seed * 48271) % 2147483647) / 2147483647) * below);
}

test("after a check it agrees with the server, whatever was lost, doubled, late or reordered", async () => {
  let compared = 0;
  for (let seed = 1; seed <= 400; seed++) {
    const [random, world] = [seeded(seed * 7919), await new World().opened()];
    const { machine, wire } = world;
    const pick = (items) => items[random(items.length)];
    for (let step = 1; step <= 120; step++) {
      const move = random(12);
      if (world.task.status !== "RUNNING") random(3) || world.append("running", "RUNNING");
      else if (move < 7) world.say(pick(["🙂", "汉字", "a", "👩‍👩‍👧 é"]));
      else if (move < 11) world.append(pick(["model_replied", "failure_handled", "message_queued"]));
      else world.append("reply_interrupted", pick(["PAUSED", "WAITING_USER", "FAILED"]));
      for (let count = random(4); count && wire.length; count--) {
        const [deliver] = wire.splice(random(3) ? 0 : random(wire.length), 1);
        const fate = random(8);
        if (fate > 0) deliver();
        if (fate > 6) wire.push(deliver);
      }
      if (!random(30)) ((world.room = null), machine.connection(false), machine.connection(true));
      if (!random(4)) await turn();
      const live = machine.draft?.id === world.stream?.id && world.stream?.points.join("");
      assert.ok(!live || live.startsWith(machine.draft.text), `seed ${seed}: wrong text`);
      if (live && machine.draft.text) compared++;
      if (step % 20) continue;
      await machine.requestRuntimeCheck(pick(CHECK_REASONS));
      await world.settle();
      assert.deepEqual(machine.events, world.log, `seed ${seed}`);
      assert.deepEqual([machine.status, machine.task.seq], [world.task.status, world.task.seq], `seed ${seed}`);
      assert.equal(machine.draft?.text, world.stream?.points.join(""), `seed ${seed}`);
      assert.equal(machine.derived.runState, classify({ ...world.check(), isStreaming: !!world.stream }));
    }
  }
  assert.ok(compared > 1000, `live text was compared only ${compared} times`);
});

test("reasoning is kept apart from the text, is fetched again after a gap, and ends where no text follows", async () => {
  const world = await new World().opened(),
    { machine } = world,
    think = (offset, text) => machine.streamEvent({ kind: "thinking", stream: 2, offset, text });
  world.stream = { id: 2, points: [] };
  [think(0, "🙂 hm"), think(2, "hm, so")];
  assert.deepEqual([machine.draft.thinking.text, machine.draft.text], ["🙂 hm, so", ""]);
  const joins = [];
  world.join = (cursors) => joins.push(cursors);
  think(20, "after a lost piece");
  await world.settle();
  assert.deepEqual(joins, [{ after: 2, stream: 2, offset: 0, thinking: 8 }]);
  world.append("message_queued");
  await world.settle();
  assert.equal(machine.draft.thinking.text, "🙂 hm, so");
  world.stream = null;
  world.append("tool_call_added");
  await world.settle();
  assert.equal(machine.draft, null);
});

test("the classifier", () => {
  const states = (statuses, facts) => new Set(statuses.split(" ").map((status) => classify({ status, ...facts })));
  const active = "PENDING PLANNING RUNNING RETRYING RECOVERING CANCELLING";
  assert.deepEqual(states(active), new Set(["running"]));
  assert.deepEqual(states(active, { isStreaming: true }), new Set(["streaming"]));
  assert.deepEqual(states(active, { isConnected: false }), new Set(["waiting_socket"]));
  assert.deepEqual(states("PAUSED RECOVERING", { asking: true }), new Set(["paused"]));
  assert.deepEqual(states("COMPLETED FAILED CANCELLED DELETED"), new Set(["terminal"]));
  assert.deepEqual(states("HIBERNATING constructor"), new Set(["unknown"]));
});

test("a check that shows no need joins nothing, and three reasons refresh the lists", async () => {
  const world = await new World().opened();
  world.append("completed", "COMPLETED");
  await world.settle();
  for (const reason of CHECK_REASONS) await world.machine.requestRuntimeCheck(reason);
  assert.deepEqual([world.joins, world.room, world.refreshes, world.timers.size], [1, null, 3, 0]);
});

test("the probe is armed until a check says that there is no stream", async () => {
  const world = await new World().opened();
  world.say("a");
  world.append("model_replied");
  await world.settle();
  assert.deepEqual([world.machine.derived.runState, world.timers.size], ["running", 1]);
  await world.probe();
  assert.equal(world.timers.size, 0);
});

test("cancel_timeout is not stopped, and the probe goes on until the end settles the text", async () => {
  const world = await new World().opened();
  world.cancel = async () => (world.append("cancelling", "CANCELLING"), world.task);
  world.say("half");
  await world.settle();
  await world.machine.stop();
  await world.probe();
  assert.deepEqual(
    [world.machine.stopping, world.machine.derived.isTerminal, world.timers.size],
    ["cancel_timeout", false, 1],
  );
  world.append("cancelled", "CANCELLED");
  world.wire.length = 0;
  await world.probe();
  assert.deepEqual(
    [world.machine.draft.state, world.machine.derived.blocksQueuedDispatch, world.timers.size],
    ["cancelled", false, 0],
  );
});
