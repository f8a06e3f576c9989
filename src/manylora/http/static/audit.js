// Who changed which name, from what to what, and when.

import { $, adapterLink, fillTable, setText } from "./dom.js";
import { describePointer, moment } from "./format.js";

const PAGE_SIZE = 100;

const COLUMNS = [
  { title: "Name", kind: "name", cell: (change) => adapterLink(change.name) },
  { title: "Action", cell: (change) => change.action },
  { title: "Before", kind: "code", cell: (change) => describePointer(change.before) },
  { title: "After", kind: "code", cell: (change) => describePointer(change.after) },
  { title: "By", cell: (change) => change.author },
  { title: "When", cell: (change) => moment(change.time) },
];

export class AuditPage {
  #controller = new AbortController();
  #changes = [];

  constructor(api) {
    this.api = api;
    $("audit-name").oninput = () => this.#load([]);
    $("audit-older").onclick = () => this.#load(this.#changes);
  }

  enter(parameters) {
    $("audit-name").value = parameters.get("name") ?? "";
    this.#load([]);
  }

  async #load(newer) {
    this.#controller.abort();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    const name = $("audit-name").value.trim();
    const query = { name, limit: PAGE_SIZE };
    if (newer.length) query.before = newer.at(-1).id;
    let older = [];
    let note = "";
    try {
      older = (await this.api.get("v1/audit", query, signal)).data;
    } catch (error) {
      if (signal.aborted) return;
      note = error.message;
    }
    this.#changes = [...newer, ...older];
    fillTable($("changes"), COLUMNS, this.#changes, (change) => String(change.id));
    $("audit-older").hidden = older.length < PAGE_SIZE;
    if (!note && this.#changes.length === 0) {
      note = "No changes yet. Uploads, splits and rollbacks will be listed here.";
      if (name)
        note = "That name has no changes. Type all of it, or clear the box to see them all.";
    }
    setText($("audit-note"), note);
  }
}
