// The bill: a plot by day, a table, and the server's CSV.

import { $, adapterLink, fillTable, saveFile, setText } from "./dom.js";
import { counted, sum, whole } from "./format.js";
import { drawBars } from "./plot.js";

const DAY_MS = 86_400_000;
const DEFAULT_DAYS = 14;
const MAX_DAYS = 366;
const MAX_SERIES = 6; // the colours that the style sheet has
const OTHERS = "(others)"; // the server's sum of all but the largest names
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Of those, cached",
  completion_tokens: "Generated tokens",
};
const MEASURES = {
  tokens: (row) => row.prompt_tokens + row.completion_tokens,
  requests: (row) => row.requests,
};
const UNNAMED = { adapter: "(base model)", tenant: "(no tenant)" };
const BYTE_ORDER_MARK = "\ufeff"; // without it, Excel misreads names that are not ASCII

export class UsagePage {
  #controller = new AbortController();
  #rows = [];

  constructor(api) {
    this.api = api;
    this.fields = $("usage-filter").elements;
    this.fields.since.value = dayOf(Date.now() - (DEFAULT_DAYS - 1) * DAY_MS);
    $("usage-filter").onchange = () => this.#load();
    $("usage-csv").onclick = () => this.#download();
    addEventListener("resize", () => this.#drawPlot());
  }

  update({ key }) {
    $("usage-tenant").hidden = Boolean(key.tenant);
    const whose = key.tenant ? "Yours only" : "Everyone's";
    setText($("usage-scope"), `${whose}. Days are in UTC.`);
  }

  enter(parameters) {
    this.fields.adapter.value = parameters.get("adapter") ?? "";
    this.#load();
  }

  async #load() {
    this.#controller.abort();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    const top = $("usage-group").value === "adapter" ? "adapter" : "tenant";
    try {
      this.#rows = (await (await this.#read({ top }, signal)).json()).data;
      this.#draw();
    } catch (error) {
      if (signal.aborted) return;
      this.#rows = [];
      this.#draw();
      setText($("usage-note"), "");
      setText($("usage-error"), error.message);
    }
  }

  async #download() {
    try {
      const csv = await (await this.#read({ format: "csv" })).blob();
      const name = $("usage-error").textContent ? "usage-incomplete.csv" : "usage.csv";
      saveFile(name, new Blob([BYTE_ORDER_MARK, csv], { type: "text/csv" }));
    } catch (error) {
      setText($("usage-error"), error.message);
    }
  }

  async #read(query, signal) {
    for (const [name, value] of new FormData($("usage-filter"))) {
      if (value.trim()) query[name] = value.trim();
    }
    setText($("usage-error"), "");
    try {
      return await this.api.open("v1/usage", query, signal);
    } catch (error) {
      if (error.status !== 503) throw error;
    }
    const response = await this.api.open("v1/usage", { ...query, partial: true }, signal);
    const warning = "A replica cannot be read, so its latest usage is missing. Do not bill this.";
    setText($("usage-error"), warning);
    return response;
  }

  #draw() {
    const field = $("usage-group").value;
    const groups = this.#groups();
    if (field === "day") groups.sort((a, b) => b.name.localeCompare(a.name));
    const nameCell = ({ name }) => {
      if (!name) return UNNAMED[field];
      return field === "adapter" && name !== OTHERS ? adapterLink(name) : name;
    };
    const columns = [{ title: field, kind: "name", cell: nameCell }];
    for (const [count, title] of Object.entries(COUNTS)) {
      const cell = ({ rows }) => whole(sum(rows.map((row) => row[count])));
      columns.push({ title, kind: "number", cell });
    }
    fillTable($("usage-rows"), columns, groups, (group) => group.name);
    setText($("usage-note"), this.#summary());
    this.#drawPlot();
  }

  #summary() {
    if (this.#rows.length === 0) {
      return "No usage matches. Widen the dates, clear the names, or try the Playground.";
    }
    const requests = counted(sum(this.#rows.map(MEASURES.requests)), "request");
    const tokens = counted(sum(this.#rows.map(MEASURES.tokens)), "token");
    return `In all, ${requests} and ${tokens}.`;
  }

  // The largest comes first, and the sum of the others last.
  #groups() {
    const field = $("usage-group").value;
    const measure = MEASURES[$("usage-measure").value];
    const groups = [];
    for (const [name, rows] of Map.groupBy(this.#rows, (row) => row[field])) {
      groups.push({ name, rows, total: name === OTHERS ? -1 : sum(rows.map(measure)) });
    }
    return groups.sort((a, b) => b.total - a.total);
  }

  #drawPlot() {
    $("usage-plot").hidden = this.#rows.length === 0;
    if (this.#rows.length === 0) return;
    const field = $("usage-group").value;
    const measure = $("usage-measure").value;
    let groups = [{ name: "all", rows: this.#rows }];
    if (field !== "day") groups = this.#groups();
    if (groups.length > MAX_SERIES) {
      const rows = groups.splice(MAX_SERIES - 1).flatMap((group) => group.rows);
      groups.push({ name: OTHERS, rows });
    }
    const labels = this.#days();
    const series = groups.map(({ name, rows }) => {
      const byDay = Map.groupBy(rows, (row) => row.day);
      const values = labels.map((day) => sum((byDay.get(day) ?? []).map(MEASURES[measure])));
      return { name: name || UNNAMED[field], values };
    });
    drawBars($("usage-plot"), { title: `${measure} a day`, series, labels });
  }

  // The days of the filter, or of the rows where it is open, up to a year of them.
  #days() {
    const used = [...new Set(this.#rows.map((row) => row.day))].sort();
    const latest = [used.at(-1), dayOf(Date.now())].sort()[1];
    const last = Date.parse(this.fields.until.value || latest);
    const since = Date.parse(this.fields.since.value || used[0]);
    const days = [];
    for (let time = Math.max(since, last - (MAX_DAYS - 1) * DAY_MS); time <= last; time += DAY_MS) {
      days.push(dayOf(time));
    }
    return days;
  }
}

function dayOf(time) {
  return new Date(time).toISOString().slice(0, "YYYY-MM-DD".length);
}
