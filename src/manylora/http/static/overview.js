// The last two minutes, the replicas, and the adapters that most need a look.

import { AdapterTable } from "./adapters/table.js";
import { $, element, fillTable, setText } from "./dom.js";
import { percent, size, whole } from "./format.js";
import { drawLines } from "./plot.js";

const WINDOW_SECONDS = 120;
const TOP_ADAPTERS = 8;

const REPLICA_COLUMNS = [
  { title: "Replica", kind: "name", cell: (replica) => replica.url },
  { title: "State", cell: replicaState },
  { title: "Running", kind: "number", cell: (replica) => replica.running },
  { title: "Waiting", kind: "number", cell: (replica) => replica.waiting },
  { title: "Requests", kind: "number", cell: (replica) => whole(replica.requests) },
  { title: "Adapters held", kind: "number", cell: adaptersHeld },
  { title: "Problems", kind: "notes bad", cell: (replica) => replica.warnings.join("\n") },
];

function replicaState(replica) {
  if (!replica.up) return element("span.badge.bad", {}, "down");
  if (replica.stalled_seconds) return element("span.badge.bad", {}, "stalled");
  if (replica.behind) return element("span.badge.warn", {}, `${replica.behind} behind`);
  if (replica.is_paused) return element("span.badge.warn", {}, "paused");
  return element("span.badge.good", {}, "up");
}

function adaptersHeld(replica) {
  if (!replica.up) return null;
  return replica.residency === "estimated" ? `about ${replica.resident}` : replica.resident;
}

export class OverviewPage {
  #samples = [];
  #previous = null;
  #status = null;

  constructor(api) {
    this.adapters = new AdapterTable(api, $("top-adapters"), $("top-adapters-note"));
    this.adapters.limit = TOP_ADAPTERS;
  }

  enter() {
    this.adapters.poll.start();
    this.#draw();
  }

  leave() {
    this.adapters.poll.stop();
  }

  update(status) {
    const reading = { ...status.traffic, epoch: status.epoch, time: performance.now() / 1000 };
    const previous = this.#previous?.epoch === reading.epoch ? this.#previous : {};
    const gain = (name) => reading[name] - previous[name];
    this.#samples.push({
      time: reading.time,
      generated: gain("generation_tokens") / gain("time"),
      prompt: gain("prompt_tokens") / gain("time"),
      "whole request": (1000 * gain("latency_seconds")) / gain("latency_count"),
      "first token": (1000 * gain("first_token_seconds")) / gain("first_token_count"),
      running: status.running,
      waiting: status.waiting,
    });
    while (this.#samples[0].time < reading.time - WINDOW_SECONDS) this.#samples.shift();
    this.#previous = reading;
    this.#status = status;
    this.adapters.status = status;
    if (!$("overview").hidden) this.#draw();
  }

  // Leaves a gap in the plots.
  interrupt() {
    if (this.#previous) this.#samples.push({ time: performance.now() / 1000 });
    this.#previous = null;
  }

  #draw() {
    const { key, fleet } = this.#status;
    const own = key.tenant ? ", yours" : "";
    const shared = key.tenant ? ", of all tenants" : "";
    this.#plot("throughput", `Tokens a second${own}`, ["generated", "prompt"]);
    this.#plot("latency", `Mean latency in ms${own}`, ["whole request", "first token"]);
    this.#plot("load", `Requests${shared}`, ["running", "waiting"]);
    setText($("overview-facts"), facts(this.#status).join(" · "));

    let gaps = "";
    if (fleet && fleet.reporting < fleet.up) {
      gaps =
        `Tokens and latency are from ${fleet.reporting} of the ${fleet.up} replicas that are up. ` +
        "The others, such as vLLM's, do not report them here.";
    }
    setText($("overview-gaps"), gaps);
    $("replicas-panel").hidden = !fleet?.replicas?.length;
    fillTable($("replicas"), REPLICA_COLUMNS, fleet?.replicas ?? [], (replica) => replica.url);
  }

  #plot(id, title, names) {
    const now = this.#samples.at(-1).time;
    drawLines($(id), {
      title,
      series: names.map((name) => ({ name, values: this.#samples.map((sample) => sample[name]) })),
      places: this.#samples.map(({ time }) => 1 - (now - time) / WINDOW_SECONDS),
      from: "2 min ago",
      to: "now",
    });
  }
}

function facts({ base_model, adapter_bytes, adapter_budget, fleet, key }) {
  const found = [base_model ?? "No replica has named its base model yet."];
  if (adapter_budget) {
    const whose = key.tenant ? "all tenants' adapters" : "adapters";
    found.push(`${whose} use ${size(adapter_bytes)} of ${size(adapter_budget)}`);
  }
  if (fleet?.hit_rate !== undefined) found.push(`hit rate ${percent(fleet.hit_rate)}`);
  return found;
}
