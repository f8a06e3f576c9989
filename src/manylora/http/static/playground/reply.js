// One answer as it arrives: its reasoning, its text and its tool calls, each shown as such.

import { element } from "../dom.js";
import { counted, duration, short } from "../format.js";

const ENDINGS = { length: "cut at Max tokens", abort: "cut short by the server" };

export class Reply {
  usage = null;
  finishReason = null;
  calls = [];
  #reasoning = new Text();
  #content = new Text();
  #thoughts = element(
    "details.reasoning",
    { open: true, hidden: true },
    element("summary", {}, "Reasoning"),
    element("p.text", {}, this.#reasoning),
  );
  #footer = element("p.footer.quiet", { role: "status" });
  node = element(
    "div.reply",
    {},
    this.#thoughts,
    element("p.text.content", {}, this.#content),
    this.#footer,
  );

  append(node) {
    this.#footer.before(node);
  }

  add(choice) {
    const delta = choice.delta ?? { content: choice.text };
    this.#content.appendData(delta.content ?? "");
    this.#reasoning.appendData(delta.reasoning ?? delta.reasoning_content ?? "");
    this.#thoughts.hidden = !this.#reasoning.data.trim();
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      this.calls[index] ??= this.#beginCall(id, part.name);
      this.calls[index].arguments.appendData(part.arguments ?? "");
    }
    this.finishReason = choice.finish_reason ?? this.finishReason;
  }

  // What the model said, for its next turn. Null if it said nothing.
  get message() {
    const message = { role: "assistant", content: this.#content.data };
    if (this.#reasoning.data) message.reasoning = this.#reasoning.data;
    if (this.awaitsResults) {
      message.tool_calls = this.calls.map((call) => ({
        id: call.id,
        type: "function",
        function: { name: call.name, arguments: call.arguments.data },
      }));
    }
    if (!this.finishReason && !message.content && !message.reasoning) return null;
    return message;
  }

  // A call that was cut off must not be run.
  get awaitsResults() {
    return this.calls.length > 0 && ["tool_calls", "stop"].includes(this.finishReason);
  }

  say(text, tone = "quiet") {
    Object.assign(this.#footer, { className: `footer ${tone}`, textContent: text });
  }

  // `identity` is the header that names what answered: "none", or NAME@DIGEST.
  finish(identity, seconds) {
    const facts = [duration(seconds)];
    if (this.usage?.completion_tokens)
      facts.unshift(counted(this.usage.completion_tokens, "token"));
    if (identity === "none") facts.unshift("no adapter");
    else if (identity) facts.unshift(short(decodeURIComponent(identity)));
    this.say(facts.join(" · "));
    const ending = ENDINGS[this.finishReason];
    if (ending) this.#footer.append(" · ", element("span.warn", {}, ending));
  }

  #beginCall(id, name) {
    const call = { id, name, arguments: new Text() };
    const title = element("p", {}, "Tool call ", element("strong", {}, name));
    this.append(element("div.call", {}, title, element("code.text", {}, call.arguments)));
    return call;
  }
}

export async function readStream(response, reply) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) break;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const { error, choices, usage } = JSON.parse(line.slice("data: ".length));
      if (error) throw new Error(error.message);
      reply.usage = usage ?? reply.usage;
      if (choices?.length) reply.add(choices[0]);
    }
  }
  if (!reply.finishReason) throw new Error("The answer broke off. Send it again.");
}
