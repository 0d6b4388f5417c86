// The zone and mask editor. The server validates the shapes like a settings file, and returns TOML.

import { sendRequest } from "./api.js";
import {
  cloneTemplate,
  setTexts,
  findElement,
  createOutline,
  paintCanvas,
  createSvgElement,
} from "./dom.js";

const dialog = findElement("#editor");
const overlay = findElement(".areas", dialog);
const output = findElement("textarea", dialog);
const drafts = new Map(); // by camera, so that closing the dialog loses nothing

let card = null;
let shapes = [];
let openShape = null;
let draggedPoint = null;
let latestRequestId = 0;

export function openEditor(selectedCard) {
  card = selectedCard;
  const saved = JSON.stringify(card.shapes);
  if (drafts.get(card.name)?.saved !== saved)
    drafts.set(card.name, { saved, shapes: JSON.parse(saved) });
  shapes = drafts.get(card.name).shapes;
  setTexts(dialog, { h2: `Zones and masks of ${card.name}` });
  dialog.showModal();
  refreshEditor();
  handleShapesChanged();
}

export function refreshEditor() {
  if (dialog.open) paintCanvas(findElement("canvas", dialog), card.live);
}

function beginShape(kind) {
  let number = 1;
  while (shapes.some(({ name }) => name === `${kind}${number}`)) number++;
  shapes.push((openShape = { kind, name: `${kind}${number}`, points: [] }));
  handleShapesChanged();
}

function finishShape() {
  if (openShape?.points.length < 3) shapes.splice(shapes.indexOf(openShape), 1);
  openShape = null;
  handleShapesChanged();
}

function handleShapesChanged() {
  findElement(".shapes", dialog).replaceChildren(...shapes.map(createShapeRow));
  for (const button of findElement(".row", dialog).children) {
    button.hidden = button.matches(".undo, .finish") !== Boolean(openShape);
  }
  overlay.classList.toggle("drawing", Boolean(openShape));
  setTexts(dialog, {
    ".hint": openShape
      ? "Tap each corner, then the first one again."
      : "A zone has its own events, and a mask is ignored. Drag a corner to move it.",
  });
  drawOverlay();
  updateToml();
}

function createShapeRow(shape) {
  const item = cloneTemplate("#shape");
  const name = findElement("input", item);
  item.dataset.kind = shape.kind;
  setTexts(item, { ".chip": shape.kind });
  name.value = shape.name;
  name.oninput = () => {
    shape.name = name.value.trim();
    drawOverlay();
    updateToml();
  };
  findElement("button", item).onclick = () => {
    shapes.splice(shapes.indexOf(shape), 1);
    if (shape === openShape) openShape = null;
    handleShapesChanged();
  };
  return item;
}

function drawOverlay() {
  overlay.replaceChildren();
  for (const shape of shapes) {
    const group = overlay.appendChild(createOutline(shape));
    for (const point of openShape && shape !== openShape ? [] : shape.points) {
      const corner = createSvgElement("circle", {
        cx: `${point[0] * 100}%`,
        cy: `${point[1] * 100}%`,
        r: 5,
      });
      group.append(Object.assign(corner, { point }));
    }
  }
}

async function updateToml() {
  const requestId = ++latestRequestId;
  const completeShapes = shapes.filter((shape) => shape !== openShape || shape.points.length >= 3);
  const body = JSON.stringify({ camera: card.name, shapes: completeShapes });
  let [text, errorMessage] = ["", ""];
  try {
    text = await (await sendRequest("toml", { method: "POST", body })).text();
  } catch (error) {
    errorMessage = error.message;
  }
  if (requestId !== latestRequestId) return;
  output.value = text;
  findElement(".copy", dialog).disabled = !text;
  setTexts(dialog, { ".problem": errorMessage, ".copy": "Copy" });
}

function getNormalizedPoint({ clientX, clientY }) {
  const { left, top, width, height } = overlay.getBoundingClientRect();
  const fractions = [(clientX - left) / width, (clientY - top) / height];
  return fractions.map((fraction) =>
    fraction < 0.01 ? 0 : fraction > 0.99 ? 1 : +fraction.toFixed(3),
  );
}

overlay.onpointerdown = (event) => {
  const { point } = event.target;
  if (openShape?.points.length >= 3 && point === openShape.points[0]) return finishShape();
  if (!point && !openShape) return;
  if (!point) openShape.points.push(getNormalizedPoint(event));
  draggedPoint = point ?? openShape.points.at(-1);
  overlay.setPointerCapture(event.pointerId);
  drawOverlay();
};
overlay.onpointermove = (event) => {
  if (!draggedPoint) return;
  Object.assign(draggedPoint, getNormalizedPoint(event));
  drawOverlay();
};
overlay.onpointerup = overlay.onpointercancel = () => {
  if (draggedPoint) updateToml();
  draggedPoint = null;
};

findElement(".add-zone", dialog).onclick = () => beginShape("zone");
findElement(".add-mask", dialog).onclick = () => beginShape("mask");
findElement(".finish", dialog).onclick = dialog.onclose = finishShape;
findElement(".undo", dialog).onclick = () => {
  openShape.points.pop();
  handleShapesChanged();
};
findElement(".copy", dialog).onclick = () => {
  output.select();
  // navigator.clipboard exists only on HTTPS and localhost.
  if (document.execCommand("copy")) setTexts(dialog, { ".copy": "Copied" });
};
