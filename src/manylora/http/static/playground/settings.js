// Reads the settings, and words a refusal in terms of them.

import { $ } from "../dom.js";

// Returns {sampling, chat, system}, or null after pointing at a mistake.
export function readSettings(isChat) {
  const form = $("settings");
  const { system, tools, reasoning_effort: effort } = form.elements;
  const chat = {};
  tools.setCustomValidity("");
  if (isChat && tools.value.trim()) {
    try {
      chat.tools = [JSON.parse(tools.value)].flat();
    } catch (error) {
      tools.setCustomValidity(`This is not JSON: ${error.message}`);
    }
  }
  if (effort.value) chat.reasoning_effort = effort.value;
  if (!form.checkValidity()) {
    $("settings-panel").open = true;
    form.reportValidity();
    return null;
  }
  const sampling = {};
  for (const input of form.querySelectorAll("input[type=number]")) {
    if (input.value) sampling[input.name] = input.valueAsNumber;
  }
  return { sampling, chat, system: system.value.trim() && system.value };
}

export function explain(error) {
  const firstSentence = error.message.split(/(?<=\.) /)[0];
  if (error.code === "context_length_exceeded") {
    return `${firstSentence} Shorten the input, lower Max tokens, or press New.`;
  }
  if (error.message.includes("has no chat template")) {
    return "This model has no chat template. Choose Completion in place of Chat.";
  }
  if (error.status === 404) {
    return `${error.message.replace(/; GET .*/, ".")} Pick another in Add a model.`;
  }
  if (error.status === 413) return "That is more than the server takes. Use smaller images.";
  const field = $("settings").elements.namedItem(error.param?.split(/[.[]/)[0] ?? "");
  if (!field) return error.message;
  return `${error.message} Change “${field.labels[0].firstChild.data.trim()}” in Settings.`;
}
