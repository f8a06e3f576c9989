// Names and warnings come from replicas, so they enter the page only as text.

const byId = (id) => document.getElementById(id);
const brief = (url) => url.replace(/^http:\/\//, "");
const drawn = {};

function node(tag, className, ...content) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...content);
  return made;
}

const cell = (className, ...content) => node("td", className, ...content);
const chips = (urls, kind) => urls.flatMap((url) => [node("span", `tier ${kind}`, brief(url)), " "]);

function replicaRow(replica) {
  const state = !replica.up ? "down" : replica.behind ? `${replica.behind} behind` : "up";
  const resident = `${replica.residency === "estimated" ? "about " : ""}${replica.resident}`;
  const numbers = [replica.running ?? "?", replica.waiting ?? "?", replica.requests, replica.up ? resident : "?"];
  const cells = numbers.map((value) => cell("number", value));
  const warnings = cell("bad", replica.warnings.join("\n"));
  return node("tr", "", cell("", brief(replica.url)), cell(state === "up" ? "good" : "bad", state), ...cells, warnings);
}

function adapterRow({ id, set, resident, conflict }) {
  const sides = Object.entries(conflict ?? {}).map(([digest, urls]) => `${digest.slice(0, 12)} on ${urls.map(brief).join(", ")}`);
  const versions = cell("bad", conflict ? `Replicas disagree:\n${sides.join("\n")}` : "");
  return node("tr", "", cell("", id), cell("", ...chips(set, "host")), cell("", ...chips(resident, "device")), versions);
}

// Redrawing an unchanged table would drop the reader's selection.
function fill(id, rows, draw) {
  const text = JSON.stringify(rows);
  if (drawn[id] !== text) byId(id).replaceChildren(...rows.map(draw));
  drawn[id] = text;
}

async function update() {
  const key = sessionStorage.getItem("key");
  const query = new URLSearchParams({ name: byId("filter").value });
  const response = await fetch(`v1/placement?${query}`, { headers: key ? { authorization: `Bearer ${key}` } : {} });
  byId("login").hidden = response.status !== 401;
  if (!response.ok) return ["bad", response.status === 401 ? "needs a key" : `error ${response.status}`];
  const { replicas, adapters, adapter_count: total, hit_rate: hitRate } = await response.json();
  fill("replicas", replicas, replicaRow);
  fill("adapters", adapters, adapterRow);
  byId("summary").textContent = hitRate === null ? "no adapter requests yet" : `hit rate ${(100 * hitRate).toFixed(1)}%`;
  byId("shown").textContent = adapters.length < total ? `${adapters.length} of ${total}; filter to find the others` : total;
  const up = replicas.filter((replica) => replica.up).length;
  return [up && up === replicas.length ? "good" : "bad", `${up} of ${replicas.length} replicas up`];
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^\x20-\x7e]/g, ""));
};

for (;;) {
  [byId("status").className, byId("status").textContent] = await update().catch(() => ["bad", "unreachable"]);
  await new Promise((resume) => setTimeout(resume, 1000));
}
