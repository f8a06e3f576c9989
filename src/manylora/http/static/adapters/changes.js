// The dialogs that change what a name points to.

import { askDialog } from "../dialog.js";
import { button, element } from "../dom.js";
import { describePointer, short } from "../format.js";
import { versionRows } from "./versions.js";

function point(api, name, shares, replaces = true) {
  const body = { lora_name: name, alias: shares, load_inplace: replaces };
  return api.post("v1/load_lora_adapter", body);
}

function confirm(action, name, consequence, submit) {
  const content = [element("p", {}, consequence)];
  return askDialog({ title: `${action} ${name}`, content, action, submit });
}

export function askPromote(api, name, model) {
  const consequence = `Every new request for ${name} will go to ${short(model)}.`;
  return confirm("Promote", name, consequence, () => point(api, name, { [model]: 1 }));
}

export async function askRollBack(api, adapter) {
  const name = adapter.id;
  const earlier = await earlierPointer(api, adapter);
  if (!earlier) throw new Error(`${name} has had no earlier version or split to go back to.`);
  const shares = typeof earlier === "string" ? { [`${name}@${earlier}`]: 1 } : earlier;
  const consequence = `This undoes its last change. It goes back to ${describePointer(earlier)}.`;
  return confirm("Roll back", name, consequence, () => point(api, name, shares));
}

// What a name stood for before its last change, as `manylora adapters rollback` finds it.
async function earlierPointer(api, adapter) {
  const changes = await api.get("v1/audit", { name: adapter.id });
  for (const { before, after } of changes.data) {
    if (before === null) break;
    if (JSON.stringify(before) !== JSON.stringify(after)) return before;
  }
  // A router's audit trail begins when it first meets a name.
  return adapter.versions.find((version) => !version.current)?.digest;
}

export function askUnload(api, name) {
  const consequence =
    "Requests for it will fail, and its versions are deleted, except those that an alias or a " +
    "mix names. This cannot be rolled back.";
  const unload = () => api.post("v1/unload_lora_adapter", { lora_name: name });
  return confirm("Unload", name, consequence, unload);
}

// The result is the name that now has the split, or null.
export async function askSplit(api, adapter) {
  const name = element("input", { value: adapter.id, required: true });
  const rows = versionRows(adapter).map((row) => targetRow(short(row.model), 100 * row.share));
  const targets = element("div.stack", {}, ...rows);
  const add = button("Add a target", () => {
    targets.append(targetRow("", 0));
    targets.lastElementChild.querySelector("textarea").focus();
  });
  const help =
    "A target is NAME@DIGEST, or a name, whose later versions it follows. Shares are relative. " +
    "Give another name to make an alias, or to replace the alias that has it.";

  async function submit() {
    const shares = Object.create(null);
    for (const row of targets.children) {
      const [target, share] = row.querySelectorAll("textarea, input");
      const model = target.value.trim();
      if (!(share.valueAsNumber > 0)) continue;
      if (!model) throw new Error("A share has no target. Name one, or set that share to 0.");
      shares[model] = (shares[model] ?? 0) + share.valueAsNumber;
    }
    if (Object.keys(shares).length === 0) throw new Error("Give a target a share above 0.");
    const alias = name.value.trim();
    try {
      await point(api, alias, shares, alias === adapter.id);
    } catch (error) {
      if (!error.message.includes("load_inplace")) throw error;
      throw new Error(`${alias} is an adapter. Give a new name, or split it on its own page.`);
    }
  }

  const content = [
    element("label", {}, "Requests for", name),
    targets,
    element("div", {}, add),
    element("p.quiet", {}, help),
  ];
  const isDone = await askDialog({ title: "Split traffic", content, action: "Split", submit });
  return isDone ? name.value.trim() : null;
}

function targetRow(model, share) {
  // A text area wraps, so that a phone shows the digest at a long name's end.
  const target = element("textarea", { value: model, rows: 1, spellcheck: false });
  const value = Number(share.toPrecision(6));
  const amount = element("input", { type: "number", min: 0, step: "any", value });
  return element(
    "div.target",
    {},
    element("label", {}, "Target", target),
    element("label", {}, "Share", amount),
  );
}
