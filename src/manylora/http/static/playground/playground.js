// Sends one input to each chosen model, and shows their transcripts side by side.

import { $, button, element, setText } from "../dom.js";
import { Attachments } from "./attachments.js";
import { MODES, MODES_BY_TASK, lines } from "./modes.js";
import { ModelPicker } from "./picker.js";
import { RequestQueue } from "./queue.js";
import { readSettings } from "./settings.js";
import { showSnippet } from "./snippets.js";
import { Transcript } from "./transcript.js";

export class PlaygroundPage {
  #transcripts = new Map();
  #sending = new Set();
  #attachments = new Attachments();
  #queue = new RequestQueue();
  #task = undefined; // null while no replica says
  #takesImages = false;

  constructor(api) {
    this.api = api;
    this.picker = new ModelPicker(api, (model) => this.#add(model));
    $("settings-panel").open = matchMedia("(min-width: 900px)").matches;
    $("settings").onsubmit = (event) => event.preventDefault();
    $("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    $("composer").onkeydown = (event) => this.#onKey(event);
    $("stop").onclick = () => this.#transcripts.forEach((transcript) => transcript.stop());
    $("new").onclick = () => {
      this.#clear();
      $("input").focus();
    };
    $("mode").onchange = () => {
      this.#clear();
      this.#showMode();
    };
  }

  update(status) {
    this.#queue.rights = status.key;
    if (status.base_model && !this.picker.baseModel) this.#add(status.base_model);
    this.picker.baseModel = status.base_model ?? this.picker.baseModel;
    if (this.#task === undefined || (status.task && status.task !== this.#task)) {
      this.#task = status.task;
      this.#takesImages = status.takes_images || !status.task;
      const names = MODES_BY_TASK[status.task] ?? Object.keys(MODES);
      $("mode").replaceChildren(...names.map((name) => new Option(MODES[name].title, name)));
      this.#showMode();
    }
  }

  enter(parameters) {
    if (!parameters.has("model")) return;
    this.#add(parameters.get("model"));
    history.replaceState(history.state, "", "#/playground");
  }

  #add(model) {
    if (this.#transcripts.has(model)) return;
    const transcript = new Transcript(model, {
      api: this.api,
      queue: this.#queue,
      onCopy: (...what) => this.#copy(...what),
      onResults: (...what) => this.#sendResults(...what),
    });
    const remove = () => {
      transcript.stop();
      transcript.node.remove();
      chip.remove();
      this.#transcripts.delete(model);
      $("picker-input").focus();
    };
    const cross = button("×", remove, { ariaLabel: `Remove ${model}` });
    const chip = element("li", {}, element("span", { title: model }, model), cross);
    this.#transcripts.set(model, transcript);
    $("chosen").append(chip);
    $("transcripts").append(transcript.node);
    setText($("composer-error"), "");
  }

  #showMode() {
    const name = $("mode").value;
    for (const node of document.querySelectorAll("[data-modes]")) {
      node.hidden = !node.dataset.modes.split(" ").includes(name);
    }
    setText($("input-label"), MODES[name].label);
    $("attach").hidden = name !== "chat" || !this.#takesImages;
  }

  #clear() {
    this.#transcripts.forEach((transcript) => transcript.clear());
    this.#attachments.images = [];
    setText($("composer-error"), "");
  }

  #onKey(event) {
    if (event.key === "Escape") $("stop").click();
    if (event.key !== "Enter" || event.isComposing || event.target.tagName !== "TEXTAREA") return;
    // A phone's keyboard has no other way to begin a line.
    const isChat = $("mode").value === "chat" && matchMedia("(hover: hover)").matches;
    if (event.ctrlKey || event.metaKey || (isChat && !event.shiftKey)) {
      event.preventDefault();
      $("send").click();
    }
  }

  // Returns null if a setting is wrong.
  #readInput() {
    const mode = MODES[$("mode").value];
    const settings = readSettings(mode === MODES.chat);
    if (!settings) return null;
    const documents = lines($("documents").value);
    return { mode, settings, documents, text: $("input").value, images: this.#attachments.images };
  }

  #lackOf(input) {
    if (this.#transcripts.size === 0) return "Choose a model first, in Add a model.";
    if (!input.text.trim() && input.images.length === 0) return "Type something to send first.";
    if (input.mode === MODES.rerank && input.documents.length === 0) {
      return "Type the documents to rank, one a line.";
    }
    return "";
  }

  async #submit() {
    const input = this.#readInput();
    if (!input) return;
    const lack = this.#lackOf(input);
    setText($("composer-error"), lack);
    if (lack) return;
    const isChat = input.mode === MODES.chat;
    if (isChat) {
      $("input").value = "";
      this.#attachments.images = [];
    }
    $("input").focus();
    const transcripts = [...this.#transcripts.values()];
    const taken = await Promise.all(transcripts.map((each) => this.#send(each, input)));
    const wasCleared = transcripts.every((each) => each.lastRequest === null);
    if (isChat && !taken.includes(true) && !wasCleared && !$("input").value) {
      $("input").value = input.text; // so that it need not be typed again
      this.#attachments.images = input.images;
    }
  }

  #sendResults(transcript, results) {
    const input = this.#readInput();
    if (!input) return;
    $("input").focus();
    this.#send(transcript, { ...input, results });
  }

  async #send(transcript, input) {
    this.#sending.add(transcript);
    this.#showButtons();
    try {
      return await transcript.send(input);
    } finally {
      this.#sending.delete(transcript);
      this.#showButtons();
    }
  }

  #showButtons() {
    const isBusy = this.#sending.size > 0;
    if (!isBusy && document.activeElement === $("stop")) $("input").focus();
    $("send").disabled = isBusy;
    $("stop").disabled = !isBusy;
  }

  // It copies what Send would send, or with nothing typed, what was sent last.
  #copy(transcript, language) {
    const input = this.#readInput();
    if (!input) return;
    let request = transcript.requestFor(input);
    if (this.#lackOf(input) && transcript.lastRequest) request = transcript.lastRequest;
    showSnippet(request, language, "authorization" in this.api.headers);
  }
}
