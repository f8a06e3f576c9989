// The box that finds a model among all that can be served, by mouse or by keyboard.

import { stateBadge } from "../adapters/table.js";
import { $, element } from "../dom.js";
import { whole } from "../format.js";
import { sleep } from "../poll.js";

const OPTIONS = 8;
const TYPING_MS = 120;

export class ModelPicker {
  baseModel = null;
  #input = $("picker-input");
  #list = $("picker-options");
  #names = [];
  #active = -1;
  #controller = new AbortController();

  constructor(api, onPick) {
    Object.assign(this, { api, onPick });
    this.#input.onclick = () => this.#search(0);
    this.#input.oninput = () => this.#search(TYPING_MS);
    this.#input.onblur = () => this.#close();
    this.#input.onkeydown = (event) => this.#onKey(event);
    this.#list.onmousedown = (event) => event.preventDefault(); // or the box would lose the focus
  }

  #onKey(event) {
    if (event.isComposing) return;
    if (event.key === "Escape") {
      this.#close();
    } else if (event.key === "Enter") {
      // What is typed need not be listed: NAME@DIGEST and a checkpoint's folder are not.
      this.#pick(this.#names[this.#active] ?? this.#input.value.trim());
    } else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      event.preventDefault();
      const step = event.key === "ArrowDown" ? 1 : -1;
      if (this.#list.hidden) this.#search(0);
      else this.#activate(Math.max(0, Math.min(this.#active + step, this.#names.length - 1)));
    }
  }

  async #search(delayMs) {
    this.#controller.abort();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.#activate(-1);
    await sleep(delayMs, signal);
    const text = this.#input.value.trim();
    try {
      const found = await this.api.get("v1/console/search", { name: text, limit: OPTIONS }, signal);
      this.#show(text, found);
    } catch (error) {
      if (!signal.aborted) this.#open([], error.message);
    }
  }

  #show(text, { count, data }) {
    const options = data.map((adapter) => [adapter.id, stateBadge(adapter)]);
    if (this.baseModel?.toLowerCase().includes(text.toLowerCase())) {
      const base = [this.baseModel, element("span.badge", {}, "base model")];
      if (data[0]?.id === text) options.push(base);
      else options.unshift(base);
    }
    let note = "";
    if (count > data.length) note = `${whole(count - data.length)} more. Type to narrow them.`;
    if (options.length === 0) note = "No name has that in it. Enter adds it as it is typed.";
    this.#open(options, note);
    if (text && options.length) this.#activate(0);
  }

  #open(options, note) {
    this.#names = options.map(([name]) => name);
    const items = options.map(([name, badge], index) => {
      const properties = { id: `option-${index}`, role: "option", onclick: () => this.#pick(name) };
      return element("li", properties, element("span", {}, name), badge);
    });
    if (note) items.push(element("li.quiet", { role: "presentation" }, note));
    this.#list.replaceChildren(...items);
    this.#list.hidden = false;
    this.#input.ariaExpanded = true;
  }

  #activate(index) {
    this.#active = index;
    [...this.#list.children].forEach((item, at) => (item.ariaSelected = at === index));
    this.#input.setAttribute("aria-activedescendant", index < 0 ? "" : `option-${index}`);
  }

  #pick(name) {
    if (name) this.onPick(name);
    this.#input.value = "";
    this.#close();
  }

  #close() {
    this.#controller.abort();
    this.#activate(-1);
    this.#list.hidden = true;
    this.#input.ariaExpanded = false;
  }
}
