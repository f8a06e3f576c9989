import { $, call, clearErrorsOnClick, element, fill, poll, setText } from "./common.js";

const brief = (url) => url.replace(/^http:\/\//, "");
const cell = (className, ...content) => element("td", className, ...content);
const chips = (urls, kind) => urls.flatMap((url) => [element("span", `tier ${kind}`, brief(url)), " "]);

function replicaRow(replica) {
  const state = !replica.up ? "down" : replica.behind ? `${replica.behind} behind` : "up";
  const resident = `${replica.residency === "estimated" ? "about " : ""}${replica.resident}`;
  const numbers = [replica.running ?? "?", replica.waiting ?? "?", replica.requests, replica.up ? resident : "?"];
  return element(
    "tr",
    "",
    cell("name", brief(replica.url)),
    cell(state === "up" ? "good" : "bad", state),
    ...numbers.map((value) => cell("number", value)),
    cell("notes bad", replica.warnings.join("\n")),
  );
}

function adapterRow({ id, set, resident, conflict, refused, errors }) {
  const sides = Object.entries(conflict ?? {}).map(([digest, urls]) => `${digest.slice(0, 12)} on ${urls.map(brief).join(", ")}`);
  const problems = Object.entries(errors).map(([message, urls]) => `${urls.map(brief).join(", ")}: ${message}`);
  if (conflict) problems.unshift("Replicas disagree:", ...sides);
  return element(
    "tr",
    "",
    cell("name", id),
    refused ? cell("", element("span", "tier", "not loaded")) : cell("", ...chips(set, "host")),
    cell("", ...chips(resident, "device")),
    cell("notes bad", problems.join("\n")),
  );
}

async function update(signal) {
  const query = new URLSearchParams({ name: $("filter").value });
  const response = await call(`v1/placement?${query}`, undefined, signal);
  const { replicas, adapters, adapter_count: total, hit_rate: hitRate, relays } = await response.json();
  fill($("replicas"), replicas, (replica) => replica.url, replicaRow);
  fill($("adapters"), adapters, (adapter) => adapter.id, adapterRow);
  $("clear").hidden = !relays || !adapters.some((adapter) => Object.keys(adapter.errors).length);
  setText($("summary"), hitRate === null ? "no adapter requests yet" : `hit rate ${(100 * hitRate).toFixed(1)}%`);
  setText($("shown"), adapters.length < total ? `${adapters.length} of ${total}; filter to find the others` : total);
  const up = replicas.filter((replica) => replica.up).length;
  return [up && up === replicas.length ? "good" : "bad", `${up} of ${replicas.length} replicas up`];
}

clearErrorsOnClick($("clear"));
poll(update);
