// Elements, figures as text, and the tooltip. Strings only ever become text nodes.
"use strict";

const MIB = 2 ** 20;

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {E}
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => HTMLElement} */
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(name: string) => string} A style that picks one of the sheet's colours. */
const colour = (name) => `--colour: var(--${name})`;

/** @type {(value: number, digits?: number) => string} */
const figure = (value, digits = 0) =>
  value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });

/** @type {(bytes: number) => string} */
function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < MIB ? `${figure(bytes / 1024)} KiB` : `${figure(bytes / MIB, bytes % MIB ? 1 : 0)} MiB`;
}

/** @type {(seconds: number) => string} */
const duration = (seconds) => (seconds < 1 ? `${figure(1e3 * seconds, 1)} ms` : `${figure(seconds, 2)} s`);

/** @type {(layer: Layer) => string} */
const layerLabel = (layer) => (layer.name ? `${layer.name} (${layer.kind})` : layer.kind);

/** @type {(name: string, shape?: string) => HTMLElement} A swatch of a colour. */
const key = (name, shape = "") => html("span", { class: `key ${shape}`, style: colour(name) });

/** @type {(entries: string[][]) => HTMLElement} Each entry is a label, a colour, and perhaps a shape. */
const legend = (entries) =>
  html("div", { class: "legend" }, ...entries.map(([label, name, shape]) => html("span", {}, key(name, shape), label)));

/** @type {(title: string, help: string, ...content: Child[]) => HTMLElement} */
const section = (title, help, ...content) =>
  html("section", {}, html("h2", {}, title), help && html("p", { class: "quiet" }, help), ...content);

/** @type {(facts: [string, string | false][]) => HTMLElement} Each is a name, and a value unless it does not apply. */
const tiles = (facts) =>
  html("dl", {}, ...facts.map(([name, value]) => value && html("div", {}, html("dt", {}, name), html("dd", {}, value))));

const tip = html("div", { id: "tip", role: "tooltip", hidden: "" });

/** @type {(rows: Child[][]) => HTMLElement} The last child of each row is its figure. */
const tipTable = (rows) =>
  html("table", {}, ...rows.map((row) => html("tr", {}, html("td", {}, ...row.slice(0, -1)), html("td", {}, row.at(-1)))));

/** @type {(at: {clientX: number, clientY: number}, content: Child[]) => void} Beside the pointer, and on the screen. */
function showTip({ clientX, clientY }, content) {
  tip.replaceChildren();
  filled(tip, {}, content).hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  /** @type {(pointer: number, length: number, room: number) => string} */
  const beside = (pointer, length, room) =>
    `${Math.max(8, pointer + length + 22 < room ? pointer + 14 : pointer - 14 - length)}px`;
  tip.style.left = beside(clientX, tip.offsetWidth, clientWidth);
  tip.style.top = beside(clientY, tip.offsetHeight, clientHeight);
}
