// DOM and formatting helpers. Names and labels are always inserted as text, never as markup.

export const findElement = (selector, root = document) => root.querySelector(selector);
export const cloneTemplate = (template) =>
  findElement(template).content.firstElementChild.cloneNode(true);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Set the text of the elements in `root`, by selector. An empty chip is hidden. */
export function setTexts(root, texts) {
  for (const [selector, value] of Object.entries(texts)) {
    const element = findElement(selector, root);
    const text = value || "";
    if (element.textContent !== text) element.textContent = text;
    if (element.matches(".chip")) element.hidden = !text;
  }
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** The SVG overlay of a zone or a mask, with its name. */
export function createOutline({ kind, name, points }) {
  const polygon = createSvgElement("polygon", { points: points.join(" ") });
  const group = createSvgElement("g", { "data-kind": kind });
  group.append(
    createSvgElement("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, polygon),
  );
  if (points.length) {
    const [x, y] = points.reduce((a, b) => (a[0] + a[1] <= b[0] + b[1] ? a : b));
    group.append(
      createSvgElement("text", { x: `${x * 100}%`, y: `${y * 100}%`, dx: 7, dy: 16 }, name),
    );
  }
  return group;
}

/** Copy a bitmap or a canvas into the canvas of a `.picture`, and match its size. */
export function paintCanvas(canvas, source) {
  if (canvas.width !== source.width || canvas.height !== source.height) {
    Object.assign(canvas, { width: source.width, height: source.height });
    canvas.parentElement.style.setProperty("--aspect", source.width / source.height);
  }
  canvas.getContext("2d").drawImage(source, 0, 0);
}

export const formatCount = (count, noun) =>
  `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function formatDuration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  if (seconds < 119.5) return `${Math.round(seconds)} s`;
  return seconds < 7170 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const DAY_S = 86_400;
const getUtcOffsetS = (seconds) => -60 * new Date(seconds * 1000).getTimezoneOffset();

/** The `timeZoneName` option for a Unix time: set if its local time occurs twice. */
export function getZoneFormat(seconds) {
  const [before, current, after] = [-DAY_S, 0, DAY_S].map((shift) =>
    getUtcOffsetS(seconds + shift),
  );
  const alternative = current === before ? after : before;
  const isAmbiguous =
    before > after && getUtcOffsetS(seconds + current - alternative) === alternative;
  return { timeZoneName: isAmbiguous ? "short" : undefined };
}

/** A Unix time in the browser's time zone, with the date unless it is today. */
export function formatTime(seconds) {
  const date = new Date(seconds * 1000);
  const today = new Date();
  const zoneFormat = getZoneFormat(seconds);
  if (date.toDateString() === today.toDateString()) return date.toLocaleTimeString([], zoneFormat);
  const year = date.getFullYear() === today.getFullYear() ? undefined : "numeric";
  const parts = { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  return date.toLocaleString([], { ...parts, ...zoneFormat });
}
