// One model's column: its own conversation, and the requests that carry it on.

import { button, element } from "../dom.js";
import { thumbnail } from "./attachments.js";
import { Reply } from "./reply.js";
import { explain } from "./settings.js";

const STREAMING = { stream: true, stream_options: { include_usage: true } };
const NEAR_END_PIXELS = 40;

export class Transcript {
  lastRequest = null;
  #messages = [];
  #controller = new AbortController();
  #session = "";
  #followsEnd = true;
  #turns = element("div.turns", { tabIndex: 0 });

  // `onCopy` gets a language, and `onResults` the messages that answer the model's tool calls.
  constructor(model, { api, queue, onCopy, onResults }) {
    Object.assign(this, { model, api, queue, onResults });
    const copies = ["curl", "Python"].map((language) =>
      button(language, () => onCopy(this, language), { ariaLabel: `Copy as ${language}` }),
    );
    const head = element("div.row", {}, element("h2.grow", { title: model }, model), ...copies);
    this.node = element("article.panel", { ariaLabel: model }, head, this.#turns);
    this.#turns.onscroll = () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#turns;
      this.#followsEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
    };
    const changes = { childList: true, characterData: true, subtree: true };
    new MutationObserver(() => this.#scroll()).observe(this.#turns, changes);
    this.clear();
  }

  stop() {
    this.#controller.abort();
  }

  clear() {
    this.stop();
    this.#messages = [];
    this.lastRequest = null;
    this.#turns.replaceChildren();
    // With it, a conversation with an alias stays on one version.
    this.#session = crypto.getRandomValues(new Uint32Array(2)).join("-");
  }

  requestFor(input) {
    const messages = [...this.#messages, ...newMessages(input)];
    const body = { model: this.model, ...input.mode.body(input, messages) };
    return { path: input.mode.path, body };
  }

  // The result is whether the input is now part of the conversation.
  async send(input) {
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    const messages = this.#messages; // `clear` may replace it meanwhile
    const request = this.requestFor(input);
    const reply = new Reply();
    this.lastRequest = request;
    this.#turns.querySelector("form")?.remove();
    this.#turns.append(drawInput(input), reply.node);
    this.#followsEnd = true;
    try {
      const work = () => this.#exchange(input.mode, request, reply, signal);
      await this.queue.run(work, signal, (reason) => reply.say(reason));
    } catch (error) {
      if (signal.aborted) reply.say("Stopped.", "warn");
      else if (error instanceof TypeError) reply.say("The answer broke off. Send it again.", "bad");
      else reply.say(explain(error), "bad");
      if (!reply.message) return false;
    }
    if (request.body.messages) messages.push(...newMessages(input), reply.message);
    if (reply.awaitsResults) reply.node.append(this.#resultsForm(reply.calls));
    return true;
  }

  async #exchange(mode, { path, body }, reply, signal) {
    const started = performance.now();
    reply.say("Waiting for the server…");
    const sent = mode.streams ? { ...body, ...STREAMING } : body;
    const response = await this.api.post(path, sent, signal, { "x-session-id": this.#session });
    reply.say("Answering…");
    await mode.read(response, reply, body);
    reply.finish(response.headers.get("x-manylora-adapter"), (performance.now() - started) / 1000);
  }

  #resultsForm(calls) {
    const inputs = calls.map(() => element("input"));
    const labels = calls.map(({ name }, at) =>
      element("label", {}, `Result of ${name}`, inputs[at]),
    );
    const send = element("div", {}, element("button", {}, "Give the result"));
    const form = element("form.stack", { autocomplete: "off" }, ...labels, send);
    form.onsubmit = (event) => {
      event.preventDefault();
      const results = calls.map(({ id }, at) => ({
        role: "tool",
        tool_call_id: id,
        content: inputs[at].value,
      }));
      this.onResults(this, results);
    };
    return form;
  }

  #scroll() {
    if (this.#followsEnd) this.#turns.scrollTop = this.#turns.scrollHeight;
  }
}

function newMessages({ text, images, results }) {
  if (results) return results;
  if (images.length === 0) return [{ role: "user", content: text }];
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return [{ role: "user", content: parts }];
}

function drawInput({ text, images, results }) {
  if (results) {
    const contents = results.map(({ content }) => element("code.text", {}, content));
    return element("div.call", {}, element("p", {}, "Tool result"), ...contents);
  }
  return element("div.sent", {}, ...images.map(thumbnail), element("p.text", {}, text));
}
