// One camera's card.

import { cloneTemplate, setTexts, findElement, createOutline, paintCanvas } from "./dom.js";
import { drawHelix, drawProfile } from "./plots.js";

export class CameraCard {
  element = cloneTemplate("#camera");
  live = findElement(".live", this.element);
  isVisible = true;
  shapes = [];
  #state = {};
  #helixPoints = [];

  constructor(name) {
    this.name = name;
    setTexts(this.element, { h2: name });
  }

  /** Display one part of an update. `CameraView` in live.py builds them. */
  async applyPart({ name, fields, jpeg }) {
    if (jpeg) {
      const bitmap = await createImageBitmap(jpeg);
      paintCanvas(findElement(`canvas.${name}`, this.element), bitmap);
      bitmap.close();
    }
    if (name === "live") findElement(".edit", this.element).disabled = false;
    if (name === "state") this.#showState(fields);
    if (name === "areas") this.#showAreas(fields);
    if (name === "fpi") this.#showSummary(fields);
    if (name === "helix") this.#helixPoints = fields.points;
  }

  rotateHelix(angle) {
    const { embedded, period_s } = this.#state;
    drawHelix(findElement(".helix", this.element), embedded ? this.#helixPoints : [], angle, {
      isLocked: period_s,
    });
  }

  #showState(state) {
    this.#state = state;
    const isOnline = state.state === "online";
    const dropped = state.dropped ? ` · ${state.dropped.toLocaleString()} dropped` : "";
    const score = ` ${Math.round(state.score * 100)}%`;
    const noRhythmReason = state.embedded
      ? state.no_rhythm
      : isOnline
        ? "gathering frames"
        : "no frames";
    setTexts(this.element, {
      ".state": state.state,
      ".rate": isOnline && `${state.fps.toFixed(1)} fps${dropped}`,
      ".label": state.label && state.label + score,
      ".stall": state.stalled && "stalled",
      ".problem": [state.reason, ...(state.warnings ?? [])].filter(Boolean).join("\n"),
      ".period": state.period_s ? `${state.period_s.toFixed(2)} s` : "–",
      ".cycles": Math.floor(state.cycles).toLocaleString(),
      ".no-rhythm": !state.period_s && noRhythmReason,
    });
    findElement(".state", this.element).dataset.state = state.state;
    this.element.toggleAttribute("data-online", isOnline);
    this.#markActiveZones();
  }

  #showAreas({ zones, masks }) {
    const toShape =
      (kind) =>
      ([name, points]) => ({ kind, name, points });
    this.shapes = [...zones.map(toShape("zone")), ...masks.map(toShape("mask"))];
    findElement(".areas", this.element).replaceChildren(...this.shapes.map(createOutline));
    this.#markActiveZones();
  }

  #markActiveZones() {
    const active = this.#state.active ?? [];
    const outlines = findElement(".areas", this.element).children;
    this.shapes.forEach(({ kind, name }, i) => {
      outlines[i].toggleAttribute("data-active", kind === "zone" && active.includes(name));
    });
    setTexts(this.element, { ".moving": active.length && "activity" });
  }

  #showSummary(summary) {
    const { method, first, last, top, still } = summary;
    setTexts(this.element, {
      ".method": method === "fpi" ? "Flow profile image" : `Summary (${method})`,
      ".frames": still ? "nothing moves" : `frames ${first}–${last}`,
      ".top-frames":
        !still && top.length && `top frame${top.length > 1 ? "s" : ""} ${top.join(", ")}`,
    });
    drawProfile(findElement(".profile", this.element), summary);
  }
}
