// Everything that comes from the server is put into the page as text, never as markup.

const POINTS = 120;
const ROWS = 200;
const $ = (id) => document.getElementById(id);
const count = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" }).format;

const chosen = new Set();
let listing = null;
let drawn = "";
let previous = null;
let sending = null;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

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

async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.status === 401) $("login").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Plots

class Plot {
  constructor(id, ...names) {
    this.series = names.map((name) => ({ name, values: [] }));
    this.body = $(id).appendChild(element("div", ""));
    this.add(...names.map(() => NaN));
  }

  add(...values) {
    this.series.forEach((series, i) => (series.values = [...series.values.slice(1 - POINTS), values[i]]));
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
        const point = `${358 - (324 * (values.length - 1 - i)) / (POINTS - 1)} ${y(value)}`;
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
    const picture = shape("svg", { viewBox: "0 0 360 118", role: "img" }, ...grid, ...lines, ...times);
    this.body.replaceChildren(element("div", "row", ...legend), picture);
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

// Adapters

function adapterRow(adapter) {
  const box = Object.assign(element("input", ""), { type: "checkbox", checked: chosen.has(adapter.id) });
  box.ariaLabel = `Try ${adapter.id}`;
  box.onchange = () => (box.checked ? chosen.add(adapter.id) : chosen.delete(adapter.id));
  const tier = `${adapter.tier ?? "not loaded"}${adapter.pinned ? ", pinned" : ""}`;
  const numbers = [adapter.rank ?? "", adapter.bytes ? size(adapter.bytes) : "", count(adapter.requests), count(adapter.tokens)];
  return element(
    "tr",
    "",
    element("td", "", box),
    element("td", "", adapter.id),
    element("td", "", element("span", `tier ${adapter.tier}`, tier)),
    ...numbers.map((value) => element("td", "number", value)),
    element("td", "", element("code", "", short(adapter.digest ?? ""))),
    element("td", adapter.last_error ? "bad" : "quiet", adapter.last_error ?? adapter.targets.join(", ")),
  );
}

function showAdapters() {
  if (!listing) return;
  const wanted = $("filter").value.toLowerCase();
  const matches = listing.data.filter((adapter) => adapter.id.toLowerCase().includes(wanted));
  if (matches.length > ROWS) matches.sort((a, b) => b.requests - a.requests);
  const shown = matches.slice(0, ROWS);
  if (drawn !== (drawn = JSON.stringify(shown))) $("adapters").replaceChildren(...shown.map(adapterRow));
  const resident = listing.data.filter((adapter) => adapter.tier === "device").length;
  $("summary").textContent =
    `${listing.data.length} known, ${resident} on the device, ` +
    `in ${size(listing.device_bytes)} of ${size(listing.device_budget)}`;
  $("more").textContent = !listing.data.length
    ? "None yet. Name adapters with --lora-modules, or serve a folder of them with --adapter-source."
    : matches.length > ROWS
      ? `The busiest ${ROWS} of ${matches.length}. Filter to find the others.`
      : "";
}

function showTask() {
  const kind = listing.task === "generate" ? "generate" : "pooling";
  for (const node of document.querySelectorAll("[data-for]")) node.hidden = node.dataset.for !== kind;
  $("prompt-label").textContent = kind === "generate" ? "Prompt" : "Query";
  $("unlisted").hidden = !listing.on_demand;
  $("base").textContent = listing.base_models[0];
}

function showStatus(text, className) {
  Object.assign($("status"), { textContent: text, className });
}

async function refresh() {
  try {
    plot(await (await call("metrics")).text());
    if (!$("login").hidden) return showStatus("needs a key", "bad");
    listing = await (await call("v1/adapters")).json();
    showTask();
    showAdapters();
    showStatus("serving", "good");
  } catch (error) {
    showStatus(error instanceof TypeError ? "unreachable" : error.message, "bad");
  } finally {
    setTimeout(refresh, 1000);
  }
}

// Playground

async function generate(model, output, signal) {
  const prompt = $("prompt").value;
  const chat = $("chat").checked;
  const body = {
    model,
    stream: true,
    max_tokens: $("max-tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
  };
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: {"))) {
      const { error, choices } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      output.append(choices[0].text ?? choices[0].delta.content ?? "");
    }
  }
  return response;
}

async function pool(model, output, signal) {
  const query = $("prompt").value;
  const documents = $("documents").value.split("\n").filter((line) => line.trim());
  const path = documents.length ? "rerank" : listing.task === "embed" ? "v1/embeddings" : "classify";
  const response = await call(path, documents.length ? { model, query, documents } : { model, input: query }, signal);
  const { results, data } = await response.json();
  const fixed = (numbers) => numbers.map((number) => number.toFixed(4)).join(" ");
  output.textContent = results
    ? results.map((result) => `${fixed([result.relevance_score])}  ${documents[result.index]}`).join("\n")
    : data[0].embedding
      ? `${fixed(data[0].embedding.slice(0, 8))} … (${data[0].embedding.length} dimensions)`
      : `${data[0].label ?? ""}\n${fixed(data[0].probs)}`;
  return response;
}

async function answer(model, title, signal) {
  const output = element("pre", "");
  const footer = element("p", "quiet", "…");
  $("answers").append(element("article", "panel", element("h3", "", title), output, footer));
  const start = performance.now();
  try {
    const response = await (listing.task === "generate" ? generate : pool)(model, output, signal);
    const digest = response.headers.get("x-manylora-adapter").split("@")[1];
    footer.textContent = `${digest ? short(digest) : "no adapter"} · ${Math.round(performance.now() - start)} ms`;
  } catch (error) {
    Object.assign(footer, { textContent: error.message, className: "bad" });
  }
}

$("playground").onsubmit = (event) => {
  event.preventDefault();
  if (!listing) return;
  sending?.abort();
  sending = new AbortController();
  $("answers").replaceChildren();
  answer(listing.base_models[0], "Base model", sending.signal);
  const listed = listing.data.map((adapter) => adapter.id).filter((name) => chosen.has(name));
  const typed = $("names").value.split(",").map((name) => name.trim()).filter(Boolean);
  for (const name of new Set([...listed, ...typed])) answer(name, name, sending.signal);
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  // A header holds only ASCII; anything else would fail every later request before it is sent.
  sessionStorage.setItem("key", $("key").value.replace(/[^ -~]/g, ""));
  $("login").hidden = true;
};

$("filter").oninput = showAdapters;
refresh();
