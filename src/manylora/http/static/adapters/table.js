// A table of the adapters that match a search, which keeps itself up to date.

import { adapterLink, element, fillTable, setText } from "../dom.js";
import { counted, describePointer, size, whole } from "../format.js";
import { Poll } from "../poll.js";

const TIERS = { device: "on the device", host: "in host memory", disk: "on disk" };
const DOWN = "No replica that has it is up, so its requests fail.";

export function stateBadge(adapter) {
  if (adapter.is_down) return element("span.badge.bad", {}, "down");
  let state = TIERS[adapter.tier] ?? adapter.tier ?? "not loaded";
  if (adapter.alias) state = "alias";
  if (adapter.pinned) state += ", pinned";
  return element(adapter.tier === "device" ? "span.badge.good" : "span.badge", {}, state);
}

// A table shows the first lines of each, and the whole of the one that has the focus.
export function problemsOf(adapter) {
  const errors = adapter.is_down ? [DOWN, ...adapter.errors] : adapter.errors;
  return [
    ...errors.map((error) => element("p.problem.bad", { tabIndex: 0 }, error)),
    ...adapter.warnings.map((warning) => element("p.problem.warn", { tabIndex: 0 }, warning)),
  ];
}

function columnsFor({ key, fleet }) {
  const serves = (adapter) => describePointer(adapter.alias ?? adapter.digest);
  const columns = [
    { title: "Name", kind: "name", cell: (adapter) => adapterLink(adapter.id) },
    { title: "State", cell: stateBadge },
    { title: "Serves", kind: "code", cell: serves },
    { title: "Rank", kind: "number", cell: (adapter) => adapter.rank },
  ];
  if (!fleet) {
    const title = key.tenant ? "Your requests" : "Requests";
    columns.push(
      { title: "Size", kind: "number", cell: (adapter) => adapter.bytes && size(adapter.bytes) },
      { title, kind: "number", cell: ({ requests }) => (requests ? whole(requests) : null) },
    );
  } else if (!key.tenant) {
    columns.push({ title: "Held by", cell: (adapter) => adapter.replicas.join(", ") });
  }
  columns.push({ title: "Problems", kind: "notes", cell: problemsOf });
  return columns;
}

export class AdapterTable {
  status = null;
  text = "";
  limit = 50;
  onResult = () => {};

  constructor(api, table, note) {
    Object.assign(this, { api, table, note });
    this.poll = new Poll({
      read: (signal) => this.#read(signal),
      onError: (error) => setText(note, `This list may be out of date. ${error.message}`),
      intervalMs: 2000,
      isCostly: true,
    });
  }

  async #read(signal) {
    const query = { name: this.text, limit: this.limit };
    const found = await this.api.get("v1/console/search", query, signal);
    const classOf = (adapter) => (adapter.is_down ? "down" : "");
    fillTable(this.table, columnsFor(this.status), found.data, (adapter) => adapter.id, classOf);
    setText(this.note, this.#describe(found));
    this.onResult(found);
    return found.is_listing;
  }

  #describe({ count, data, is_listing }) {
    if (is_listing) return "The server is still listing its adapters. More may appear.";
    if (count > data.length) {
      return `${data.length} of ${counted(count, "adapter")}, with any problems first.`;
    }
    if (count > 0) return `${counted(count, "adapter")}.`;
    if (this.text.trim()) return "No adapter has that in its name. Try fewer letters.";
    if (mayUpload(this.status)) return "No adapters yet. Add one with Upload, under Adapters.";
    if (this.status.key.tenant) return "Your key has no adapters yet. Ask the server's operator.";
    return "No adapters yet. Start the server with --adapter-source or --allow-runtime-lora.";
  }
}

export function mayUpload(status) {
  return status.takes_changes && status.key.changeable.length > 0;
}
