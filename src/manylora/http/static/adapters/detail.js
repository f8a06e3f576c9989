// One adapter: what it changes, its problems, and its versions with their traffic.

import { adapterPath } from "../api.js";
import { $, adapterLink, button, element, fillTable, pageAddress } from "../dom.js";
import { saveFile, setChildren, setText } from "../dom.js";
import { duration, moment, percent, short, size, whole } from "../format.js";
import { Poll } from "../poll.js";
import { askPromote, askRollBack, askSplit, askUnload } from "./changes.js";
import { problemsOf, stateBadge } from "./table.js";
import { askUpload } from "./upload.js";
import { versionRows } from "./versions.js";

export class AdapterPage {
  #name = "";
  #adapter = null;
  #status = null;

  constructor(api) {
    this.api = api;
    this.poll = new Poll({
      read: (signal) => this.#read(signal),
      onError: (error) => this.#fail(error),
      intervalMs: 2000,
    });
    $("upload-version").onclick = () => this.#act(() => askUpload(api, { name: this.#name }));
    $("split").onclick = () => this.#act(() => this.#split());
    $("roll-back").onclick = () => this.#act(() => askRollBack(api, this.#adapter));
    $("unload").onclick = () => this.#act(() => this.#unload());
    $("download").onclick = () => this.#act(() => this.#download());
    // Any route that resolves a name loads it, and this one runs nothing.
    $("adapter-load").onclick = () =>
      this.#act(() => api.get("tokenizer_info", { model: this.#name }));
  }

  update(status) {
    this.#status = status;
  }

  enter(parameters) {
    const name = parameters.get("name") ?? "";
    this.#name = name;
    setText($("adapter-name"), name);
    setText($("adapter-error"), "");
    setText($("adapter-outcome"), "");
    $("adapter-try").href = pageAddress("playground", { model: name });
    $("adapter-usage").href = pageAddress("usage", { adapter: name });
    $("adapter-audit").href = pageAddress("audit", { name });
    $("adapter-body").hidden = true;
    this.poll.start();
  }

  leave() {
    this.poll.stop();
  }

  async #read(signal) {
    const adapter = await this.api.get("v1/console/adapter", { name: this.#name }, signal);
    this.#adapter = adapter;
    setText($("adapter-error"), "");
    $("adapter-body").hidden = false;
    const outcome = $("adapter-outcome").textContent;
    if (outcome && adapter.errors.some((error) => error.includes(outcome))) {
      setText($("adapter-outcome"), ""); // the problems below say the same
    }
    setChildren($("adapter-problems"), problemsOf(adapter));
    setChildren($("adapter-facts"), factsOf(adapter));
    const isRead = adapter.alias || adapter.targets.length > 0;
    $("adapter-unread").hidden = Boolean(isRead) || adapter.is_down || !this.#status.task;
    $("adapter-usage").hidden = Boolean(adapter.alias) && adapter.versions.length === 0;
    $("adapter-changes").hidden = !adapter.may_change;
    $("download").hidden = Boolean(adapter.alias);
    const isRegistered = Boolean(adapter.alias) || adapter.versions.length > 0;
    $("roll-back").hidden = !isRegistered;
    $("unload").hidden = !isRegistered;
    const rows = versionRows(adapter);
    fillTable($("versions"), this.#columns(), rows, (row) => row.model);
    setText($("versions-note"), rows.length ? this.#scope() : "It has no version until it loads.");
  }

  #fail(error) {
    let message = `This may be out of date. ${error.message}`;
    if (error.status === 404) {
      message = "No adapter is served under this name. Search for it under Adapters.";
      $("adapter-body").hidden = true;
    }
    setText($("adapter-error"), message);
  }

  #columns() {
    const mean = (name) => (row) => {
      const count = row.traffic[`${name}_count`];
      return count ? duration(row.traffic[`${name}_seconds`] / count) : null;
    };
    return [
      { title: "Version", kind: "name code", cell: (row) => this.#versionCell(row) },
      { title: "Share", cell: shareCell },
      { title: "Requests", kind: "number", cell: (row) => whole(row.traffic.requests ?? 0) },
      { title: "Errors", kind: "number", cell: (row) => whole(row.traffic.errors ?? 0) },
      { title: "Latency", kind: "number", cell: mean("latency") },
      { title: "First token", kind: "number", cell: mean("first_token") },
      { title: "Added", cell: ({ record }) => record && moment(record.created_at) },
      { title: "By", cell: ({ record }) => record?.author },
      { title: "", kind: "actions", cell: (row) => this.#actionsCell(row) },
    ];
  }

  #versionCell(row) {
    if (row.name === this.#name) return short(row.digest);
    if (!Object.hasOwn(this.#adapter.traffic, row.name)) return short(row.model);
    return adapterLink(row.name, short(row.model));
  }

  #actionsCell(row) {
    const model = short(row.model);
    const actions = [];
    if (row.name === this.#name || Object.hasOwn(this.#adapter.traffic, row.name)) {
      const href = pageAddress("playground", { model });
      actions.push(element("a", { href, ariaLabel: `Try ${model}` }, "Try"));
    }
    if (this.#adapter.may_change && row.share < 1) {
      const promote = () => this.#act(() => askPromote(this.api, this.#name, row.model));
      actions.push(button("Promote", promote, { ariaLabel: `Promote ${model}` }));
    }
    return actions;
  }

  #scope() {
    const { key, fleet } = this.#status;
    const whose = key.tenant ? "your own requests" : "all requests";
    const since = fleet ? "each replica started" : "the server started";
    let text = `Figures are for ${whose} to a version, by any name, since ${since}.`;
    text += " Times are means.";
    if (fleet && fleet.reporting < fleet.size) {
      text += ` Only ${fleet.reporting} of ${fleet.size} replicas report them.`;
    }
    return text;
  }

  async #act(action) {
    Object.assign($("adapter-outcome"), { className: "", textContent: "" });
    try {
      await action();
    } catch (error) {
      Object.assign($("adapter-outcome"), { className: "notice bad", textContent: error.message });
    }
    if (!$("adapter").hidden) this.poll.start();
  }

  async #split() {
    const name = await askSplit(this.api, this.#adapter);
    if (name) location.hash = pageAddress("adapter", { name });
  }

  async #unload() {
    if (await askUnload(this.api, this.#name)) location.hash = "#/adapters";
  }

  async #download() {
    const name = this.#name;
    setText($("adapter-outcome"), "Downloading…");
    const response = await this.api.open(adapterPath(name), { download: true });
    saveFile(`${name}.tar`, await response.blob());
    setText($("adapter-outcome"), "");
  }
}

function shareCell({ share }) {
  return share ? element("span.badge.good", {}, percent(share)) : null;
}

function factsOf(adapter) {
  const facts = {
    State: stateBadge(adapter),
    Changes: adapter.targets.join(", "),
    Rank: adapter.rank,
    Size: adapter.bytes && size(adapter.bytes),
    Source: adapter.source === "upload:" ? "an upload" : adapter.source,
    "Held by": adapter.replicas.join(", "),
    Digest: adapter.digest && element("code", {}, adapter.digest),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  return known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
}
