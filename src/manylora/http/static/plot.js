// Line plots and stacked bars. A series is {name, values}, and NaN is a gap.

import { element } from "./dom.js";
import { compact, sum, whole } from "./format.js";

const LEFT = 44;
const TOP = 8;
const BOTTOM = 20;
const WIDEST_BAR = 48;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The axes of one drawing, in pixels, so that text keeps its size on any screen.
class Frame {
  constructor(figure, height, highest) {
    const style = getComputedStyle(figure);
    this.figure = figure;
    this.width = Math.max(200, figure.clientWidth - 2 * parseFloat(style.paddingLeft));
    this.height = height;
    const step = 2 * 10 ** Math.floor(Math.log10(Math.max(2, highest) / 2));
    this.top = Math.ceil(Math.max(2, highest) / step) * step;
  }

  x(fraction) {
    return LEFT + fraction * (this.width - LEFT - 2);
  }

  y(value) {
    return TOP + (1 - value / this.top) * (this.height - TOP - BOTTOM);
  }

  label(fraction, anchor, text) {
    return shape("text", { x: this.x(fraction), y: this.height - 4, "text-anchor": anchor }, text);
  }

  draw(title, legend, marks) {
    const grid = [0, this.top / 2, this.top].flatMap((value) => {
      const y = this.y(value);
      return [
        shape("line", { x1: LEFT, x2: this.width, y1: y, y2: y }),
        shape("text", { x: LEFT - 6, y: y + 4, "text-anchor": "end" }, compact(value)),
      ];
    });
    const viewBox = `0 0 ${this.width} ${this.height}`;
    const keys = legend.map((text, index) => element(`li.series-${index}`, {}, text));
    this.figure.replaceChildren(
      element("figcaption", {}, title),
      element("ul.legend", {}, ...keys),
      shape("svg", { viewBox, role: "img", "aria-label": title }, ...grid, ...marks),
    );
  }
}

// `places` has each value's place on the horizontal axis, from 0 to 1.
export function drawLines(figure, { title, series, places, from, to }) {
  const known = series.flatMap(({ values }) => values).filter(Number.isFinite);
  const frame = new Frame(figure, 130, Math.max(...known));
  const lines = series.map(({ values }, index) => {
    let path = "";
    values.forEach((value, at) => {
      if (!Number.isFinite(value)) return;
      const point = `${frame.x(places[at])} ${frame.y(value)}`;
      path += Number.isFinite(values[at - 1]) ? `L${point}` : `M${point}h0`;
    });
    return shape("path", { class: `series-${index}`, d: path });
  });
  const legend = series.map(({ name, values }) => {
    const last = values.findLast(Number.isFinite);
    return `${name} ${last === undefined ? "–" : compact(last)}`;
  });
  frame.draw(title, legend, [...lines, frame.label(0, "start", from), frame.label(1, "end", to)]);
}

export function drawBars(figure, { title, series, labels }) {
  const totals = labels.map((_, at) => sum(series.map(({ values }) => values[at])));
  const frame = new Frame(figure, 220, Math.max(...totals));
  const width = Math.min(WIDEST_BAR, 0.75 * (frame.x(1 / labels.length) - frame.x(0)));
  const marks = [];
  labels.forEach((label, at) => {
    const x = frame.x((at + 0.5) / labels.length) - width / 2;
    let below = 0;
    series.forEach(({ name, values }, index) => {
      if (values[at] === 0) return;
      const y = frame.y(below + values[at]);
      const bar = { class: `series-${index}`, x, y, width, height: frame.y(below) - y };
      marks.push(shape("rect", bar, shape("title", {}, `${label}, ${name}: ${whole(values[at])}`)));
      below += values[at];
    });
  });
  if (labels.length === 1) marks.push(frame.label(0.5, "middle", labels[0]));
  else marks.push(frame.label(0, "start", labels[0]), frame.label(1, "end", labels.at(-1)));
  const legend = series.map(({ name }) => name);
  frame.draw(title, legend, marks);
}
