import { $, call, clearErrorsOnClick, element, fill, poll, setText } from "./common.js";

const WINDOW_SECONDS = 120;
const ROWS = 200;
// A browser opens six connections to one server. The dashboard needs one, and a request beyond them would wait unseen.
const STREAMS = 4;
const count = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" }).format;

const chosen = new Set();
let listing = null;
let busiest = new Set();
let previous = null;
let sending = null;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const short = (digest) => digest.replace(/^.*:/, "").slice(0, 12);

// Plots

class Plot {
  constructor(id, ...names) {
    this.series = names.map((name) => ({ name, values: [] }));
    this.times = [];
    this.body = $(id).appendChild(element("div", ""));
    this.add(...names.map(() => NaN));
  }

  add(...values) {
    const now = Date.now() / 1000;
    this.times.push(now);
    this.series.forEach((series, i) => series.values.push(values[i]));
    while (this.times[0] < now - WINDOW_SECONDS) [this.times, ...this.series.map((s) => s.values)].forEach((list) => list.shift());
    const highest = Math.max(1, ...this.series.flatMap((series) => series.values).filter(Number.isFinite));
    const step = 2 * 10 ** Math.floor(Math.log10(highest));
    const top = Math.ceil(highest / step) * step;
    const y = (value) => 100 - (92 * value) / top;
    const grid = [0, top / 2, top].flatMap((value) => [
      shape("line", { x1: 34, x2: 358, y1: y(value), y2: y(value) }),
      shape("text", { x: 29, y: y(value) + 3, "text-anchor": "end" }, count(value)),
    ]);
    const lines = this.series.map(({ values }, index) => {
      const moves = values.map((value, i) => {
        const point = `${358 - (324 * (now - this.times[i])) / WINDOW_SECONDS} ${y(value)}`;
        return Number.isFinite(value) ? (Number.isFinite(values[i - 1]) ? `L${point}` : `M${point}h0`) : "";
      });
      return shape("path", { class: `series-${index}`, d: moves.join("") });
    });
    const times = [
      shape("text", { x: 34, y: 114 }, "2 min ago"),
      shape("text", { x: 358, y: 114, "text-anchor": "end" }, "now"),
    ];
    const legend = this.series.map(({ name, values }, index) => {
      const last = values.findLast(Number.isFinite);
      return element("span", `series-${index}`, `${name} ${last === undefined ? "–" : count(last)}`);
    });
    const age = now - this.times[this.series[0].values.findLastIndex(Number.isFinite)];
    if (age > 0) legend.push(element("span", "quiet", `${Math.round(age)} s ago`));
    const picture = shape("svg", { viewBox: "0 0 360 118", role: "img" }, ...grid, ...lines, ...times);
    this.body.replaceChildren(element("div", "legend", ...legend), picture);
  }
}

const throughput = new Plot("throughput", "generated", "prompt");
const latency = new Plot("latency", "whole request", "first token");
const load = new Plot("load", "running", "waiting");

function plot(metrics) {
  const now = { seconds: performance.now() / 1000 };
  for (const [, name, value] of metrics.matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm)) now[name] = Number(value);
  const gain = (name) => (previous && now[name] >= previous[name] ? now[name] - previous[name] : NaN);
  const mean = (name) => (1000 * gain(`${name}_seconds_sum`)) / gain(`${name}_seconds_count`);
  throughput.add(gain("generation_tokens_total") / gain("seconds"), gain("prompt_tokens_total") / gain("seconds"));
  latency.add(mean("e2e_request_latency"), mean("time_to_first_token"));
  load.add(now.num_requests_running, now.num_requests_waiting);
  previous = now;
}

function plotNothing() {
  for (const each of [throughput, latency, load]) each.add(NaN, NaN);
  previous = null;
}

// Adapters

function adapterRow(adapter) {
  const box = Object.assign(element("input", ""), { type: "checkbox", checked: chosen.has(adapter.id) });
  box.ariaLabel = `Try ${adapter.id}`;
  box.onchange = () => (box.checked ? chosen.add(adapter.id) : chosen.delete(adapter.id));
  const tier = `${adapter.alias ? "alias" : (adapter.tier ?? "not loaded")}${adapter.pinned ? ", pinned" : ""}`;
  const numbers = [adapter.rank ?? "", adapter.bytes ? size(adapter.bytes) : "", count(adapter.requests), count(adapter.tokens)];
  return element(
    "tr",
    "",
    element("td", "", box),
    element("td", "name", adapter.id),
    element("td", "", element("span", `tier ${adapter.tier}`, tier)),
    ...numbers.map((value) => element("td", "number", value)),
    element("td", "", element("code", "", short(adapter.digest ?? ""))),
    element(
      "td",
      "notes",
      element("div", "quiet", (adapter.alias ? Object.keys(adapter.alias) : adapter.targets).join(", ")),
      ...adapter.warnings.map((warning) => element("div", "warn", warning)),
      element("div", "bad", adapter.last_error ?? ""),
    ),
  );
}

function showAdapters(rank = true) {
  if (!listing) return;
  const wanted = $("filter").value.toLowerCase();
  const matches = listing.data.filter((adapter) => adapter.id.toLowerCase().includes(wanted));
  if (rank || matches.length <= ROWS) {
    const ranked = matches.toSorted((a, b) => b.warnings.length - a.warnings.length || b.requests - a.requests);
    busiest = new Set(ranked.slice(0, ROWS).map((adapter) => adapter.id));
  }
  const failed = matches.filter((adapter) => adapter.last_error);
  const others = matches.filter(({ id, last_error }) => !last_error && (busiest.has(id) || chosen.has(id)));
  fill($("adapters"), [...failed, ...others], (adapter) => adapter.id, adapterRow);
  const loaded = listing.data.filter((adapter) => adapter.digest).length;
  const resident = listing.data.filter((adapter) => adapter.tier === "device").length;
  const absent = listing.data.filter((adapter) => !adapter.digest && !adapter.alias).length;
  const refused = absent ? `; ${absent} not loaded` : "";
  const memory = `${size(listing.device_bytes)} of ${size(listing.device_budget)}`;
  setText($("summary"), `${loaded} loaded, ${resident} on the device, in ${memory}${refused}`);
  $("clear").hidden = !listing.data.some((adapter) => adapter.last_error);
  const hidden = matches.length - failed.length - others.length;
  const none = "None yet. Name adapters with --lora-modules, or serve a folder of them with --adapter-source.";
  setText($("more"), !listing.data.length ? none : hidden ? `${hidden} quieter ones are not shown. Filter to find them.` : "");
}

function showTask() {
  const kind = listing.task === "generate" ? "generate" : "pooling";
  for (const node of document.querySelectorAll("[data-for]")) node.hidden = node.dataset.for !== kind;
  setText($("prompt-label"), kind === "generate" ? "Prompt" : "Query");
  $("unlisted").hidden = !listing.on_demand;
  setText($("base"), listing.base_models[0] + (listing.tenant ? `, as ${listing.tenant}` : ""));
}

async function refresh(signal) {
  await call("health", undefined, signal);
  listing = await (await call("v1/adapters", undefined, signal)).json();
  plot(await (await call("metrics", undefined, signal)).text());
  showTask();
  showAdapters(!$("adapters").matches(":hover")); // rows stay put under the pointer
  return ["good", "serving"];
}

// Playground

async function generate(model, { prompt, chat, maxTokens, temperature }, output, signal) {
  const body = {
    model,
    stream: true,
    max_tokens: maxTokens,
    temperature,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
  };
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let reason = null;
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: {"))) {
      const { error, choices } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      output.append(choices[0].text ?? choices[0].delta.content ?? "");
      const thought = choices[0].delta?.reasoning ?? choices[0].delta?.reasoning_content;
      if (thought) output.append(element("span", "quiet", thought));
      reason = choices[0].finish_reason ?? reason;
    }
  }
  if (!reason) throw new Error("The answer broke off.");
  return { response, cut: { length: "cut at the token limit", abort: "cut short by the server" }[reason] };
}

async function pool(model, { prompt: query, documents }, output, signal) {
  const path = documents.length ? "rerank" : listing.task === "embed" ? "v1/embeddings" : "classify";
  const response = await call(path, documents.length ? { model, query, documents } : { model, input: query }, signal);
  const { results, data } = await response.json();
  const fixed = (numbers) => numbers.map((number) => number.toFixed(4)).join(" ");
  output.textContent = results
    ? results.map((result) => `${fixed([result.relevance_score])}  ${documents[result.index]}`).join("\n")
    : data[0].embedding
      ? `${fixed(data[0].embedding.slice(0, 8))} … (${data[0].embedding.length} dimensions)`
      : `${data[0].label ?? ""}\n${fixed(data[0].probs)}`;
  return { response };
}

// Adds a card, and returns the function that fills it.
function card(model, title, input, signal) {
  const output = element("pre", "");
  const footer = element("p", "quiet", "not sent yet");
  $("answers").append(element("article", "panel", element("h3", "", title), output, footer));
  return async () => {
    const start = performance.now();
    footer.textContent = "…";
    try {
      const { response, cut } = await (listing.task === "generate" ? generate : pool)(model, input, output, signal);
      const digest = response.headers.get("x-manylora-adapter").split("@")[1];
      footer.textContent = `${digest ? short(digest) : "no adapter"} · ${Math.round(performance.now() - start)} ms`;
      if (cut) footer.append(" · ", element("span", "warn", cut));
    } catch (error) {
      Object.assign(footer, { textContent: error.message, className: "bad" });
    }
  };
}

$("playground").onsubmit = (event) => {
  event.preventDefault();
  if (!listing) return;
  sending?.abort();
  const { signal } = (sending = new AbortController());
  const input = {
    prompt: $("prompt").value,
    chat: $("chat").checked,
    maxTokens: $("max-tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    documents: $("documents").value.split("\n").filter((line) => line.trim()),
  };
  $("answers").replaceChildren();
  const listed = listing.data.map((adapter) => adapter.id).filter((name) => chosen.has(name));
  const typed = $("names").value.split(",").map((name) => name.trim()).filter(Boolean);
  const waiting = [card(listing.base_models[0], "Base model", input, signal)];
  for (const name of new Set([...listed, ...typed])) waiting.push(card(name, name, input, signal));
  const sendNext = () => signal.aborted || waiting.shift()?.().then(sendNext);
  for (let stream = 0; stream < STREAMS; stream++) sendNext();
};

$("filter").oninput = () => showAdapters();
clearErrorsOnClick($("clear"));
poll(refresh, plotNothing);
