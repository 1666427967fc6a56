// Elements and numbers. Text enters the page only as text nodes, so it is never markup.

const $ = (selector) => document.querySelector(selector);
const present = (value) => value !== null && value !== undefined && value !== false;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (present(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(present));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const shownFrom = new WeakMap();

/** Rebuild `element` only if `data` has changed, so that focus and selected text survive. */
function show(element, data, build) {
  const key = JSON.stringify(data);
  if (shownFrom.get(element) === key) return;
  shownFrom.set(element, key);
  element.replaceChildren(...build().filter(present));
}

const whole = (value) => Math.round(value).toLocaleString("en-US");
const compact = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 7,
});

function number(value, digits = 5) {
  if (!present(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-3)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  return size >= 1e4 ? whole(value) : String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return `${minutes ? `${minutes}m ` : ""}${Math.floor(seconds % 60)}s`;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const colour = (index) => `colour-${index % 8}`;
