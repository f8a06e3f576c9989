// The kinds of request. Each makes a body from the form's input, and draws the answer.

import { element } from "../dom.js";
import { sum } from "../format.js";
import { readStream } from "./reply.js";

const SHOWN_DIMENSIONS = 6;

export const MODES = {
  chat: {
    title: "Chat",
    label: "Message",
    path: "v1/chat/completions",
    body({ settings }, messages) {
      const system = settings.system ? [{ role: "system", content: settings.system }] : [];
      const fields = { ...settings.sampling, ...settings.chat };
      return { messages: [...system, ...messages], ...fields };
    },
    streams: true,
    read: readStream,
  },
  complete: {
    title: "Completion",
    label: "Text to continue",
    path: "v1/completions",
    body: ({ text, settings }) => ({ prompt: text, ...settings.sampling }),
    streams: true,
    read: readStream,
  },
  embed: {
    title: "Embed",
    label: "Texts, one a line",
    path: "v1/embeddings",
    body: ({ text }) => ({ input: lines(text) }),
    read: drawing(drawEmbeddings),
  },
  rerank: {
    title: "Rerank",
    label: "Query",
    path: "v1/rerank",
    body: ({ text, documents }) => ({ query: text, documents }),
    read: drawing(drawRanking),
  },
  classify: {
    title: "Classify",
    label: "Texts, one a line",
    path: "classify",
    body: ({ text }) => ({ input: lines(text) }),
    read: drawing(drawClasses),
  },
};

export const MODES_BY_TASK = {
  generate: ["chat", "complete"],
  embed: ["embed", "rerank"],
  classify: ["rerank", "classify"],
};

export function lines(text) {
  return text.split("\n").filter((line) => line.trim());
}

function drawing(draw) {
  return async (response, reply, body) => {
    const answer = await response.json();
    reply.usage = answer.usage;
    reply.append(element("ol.results", {}, ...draw(answer, body)));
  };
}

function result(figure, text, detail = null) {
  const line = element("div", {}, element("strong", {}, figure), element("span", {}, text));
  return element("li", {}, line, detail && element("code.quiet", {}, detail));
}

function fixed(numbers) {
  return numbers.map((number) => number.toFixed(4)).join(" ");
}

function drawEmbeddings({ data }, { input }) {
  const dot = (a, b) => sum(a.map((value, index) => value * b[index]));
  const first = data[0].embedding;
  const items = data.map(({ embedding, index }) => {
    const cosine = dot(first, embedding) / Math.sqrt(dot(first, first) * dot(embedding, embedding));
    const start = fixed(embedding.slice(0, SHOWN_DIMENSIONS));
    return result(fixed([cosine]), input[index], `${start} …`);
  });
  const caption = `${first.length} dimensions. In bold, the cosine similarity to the first text.`;
  return [...items, element("li.quiet", {}, caption)];
}

function drawRanking({ results }, { documents }) {
  return results.map((each) => result(fixed([each.relevance_score]), documents[each.index]));
}

function drawClasses({ data }, { input }) {
  return data.map(({ label, probs }, index) => result(label, input[index], fixed(probs)));
}
