// A request as a curl command or a Python program. The key is read from the environment.

import { askDialog } from "../dialog.js";
import { element } from "../dom.js";

const CLIENT_METHODS = {
  "v1/chat/completions": "chat.completions.create",
  "v1/completions": "completions.create",
  "v1/embeddings": "embeddings.create",
};
const NOT_IN_OPENAI = ["top_k", "repetition_penalty"];
// JSON escapes the other control characters. A terminal would act on these, or hide them.
const UNSEEN = /[\u007f-\u009f\u00ad\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g;

function json(value) {
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(UNSEEN, escaped);
}

function asCurl({ path, body }, hasKey) {
  const url = new URL(path, document.baseURI).href.replaceAll("'", "%27");
  const lines = [`curl '${url}' \\`];
  if (hasKey) lines.push('  -H "Authorization: Bearer $MANYLORA_API_KEY" \\');
  // The shell reads nothing in a quoted here-document, and it can be longer than an argument.
  lines.push("  -H 'Content-Type: application/json' --data-binary @- <<'JSON'", json(body), "JSON");
  return lines.join("\n") + "\n";
}

function asPython({ path, body }, hasKey) {
  const address = (relative) => json(new URL(relative, document.baseURI).href);
  const key = hasKey ? 'os.environ["MANYLORA_API_KEY"]' : '"none"';
  const lines = hasKey ? ["import os", ""] : [];
  lines.push("from openai import OpenAI", "");
  lines.push(`client = OpenAI(base_url=${address("v1")}, api_key=${key})`);
  const method = CLIENT_METHODS[path];
  if (!method) {
    lines.push(`body = ${literal(body, "")}`);
    lines.push(`print(client.post(${address(path)}, body=body, cast_to=object))`);
    return lines.join("\n") + "\n";
  }
  const fields = Object.entries(body).filter(([name]) => !NOT_IN_OPENAI.includes(name));
  const extra = Object.entries(body).filter(([name]) => NOT_IN_OPENAI.includes(name));
  if (extra.length) fields.push(["extra_body", Object.fromEntries(extra)]);
  lines.push(`answer = client.${method}(`);
  lines.push(...fields.map(([name, value]) => `    ${name}=${literal(value, "    ")},`));
  lines.push(")", "print(answer.to_json())");
  return lines.join("\n") + "\n";
}

function literal(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return json(value);
  const inner = `${indent}    `;
  const isList = Array.isArray(value);
  const items = Object.entries(value).map(([name, item]) => {
    const label = isList ? "" : `${json(name)}: `;
    return `${inner}${label}${literal(item, inner)},\n`;
  });
  const [open, close] = isList ? "[]" : "{}";
  return items.length ? `${open}\n${items.join("")}${indent}${close}` : open + close;
}

export function showSnippet(request, language, hasKey) {
  const value = language === "curl" ? asCurl(request, hasKey) : asPython(request, hasKey);
  const code = element("textarea.code", { value, readOnly: true, rows: 16, ariaLabel: "Code" });
  code.setSelectionRange(0, 0); // or it would open at its end
  const content = [code];
  if (hasKey) content.push(element("p.quiet", {}, "Set MANYLORA_API_KEY to your key to run it."));
  function submit() {
    code.select();
    // `navigator.clipboard` is missing on plain HTTP.
    if (!document.execCommand("copy")) throw new Error("Copy the selected text by hand.");
  }
  return askDialog({ title: `Copy as ${language}`, content, action: "Copy", submit });
}
