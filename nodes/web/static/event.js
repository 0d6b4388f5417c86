// The card of one event in the timeline.

import { loadImage } from "./api.js";
import {
  cloneTemplate,
  formatCount,
  formatDuration,
  setTexts,
  findElement,
  getZoneFormat,
  formatTime,
} from "./dom.js";

const REASON_LABELS = {
  offline: "camera lost",
  unobserved: "frames lost",
  cut: "cut in the video",
  shutdown: "run ended",
  interrupted: "interrupted",
};

export function createEventCard(event) {
  const card = cloneTemplate("#event");
  const isOpen = event.end_s === null;
  const locationText = event.zone === "all" ? event.camera : `${event.camera} · ${event.zone}`;
  const details = [
    !isOpen && formatDuration(event.end_s - event.start_s),
    event.cycles && formatCount(Math.floor(event.cycles), "cycle"),
    event.period_s && `period ${event.period_s.toFixed(2)} s`,
    REASON_LABELS[event.reason],
  ].filter(Boolean);
  const texts = {
    ".when": formatTime(event.start_s),
    ".where": locationText,
    ".detail": details.join(" · "),
  };
  setTexts(card, { ...texts, ".type": event.type, ".label": event.label });
  card.dataset.kind = event.type;
  card.disabled = !event.has_image;

  const path = `events/${encodeURIComponent(event.id)}`;
  const setPlaceholder = (text) => (findElement(".thumbnail", card).dataset.note = text);
  if (event.has_image)
    loadImage(findElement("img", card), `${path}/thumbnail`).catch(() =>
      setPlaceholder("no picture"),
    );
  else setPlaceholder(isOpen ? "going on now" : "no picture");

  card.onclick = async () => {
    const dialog = findElement("#moment");
    const start = new Date(event.start_s * 1000).toLocaleString([], getZoneFormat(event.start_s));
    setTexts(dialog, {
      h2: locationText,
      p: [event.type, start, ...details, event.label].filter(Boolean).join(" · "),
    });
    findElement("img", dialog).hidden = true;
    dialog.showModal();
    const showError = (error) => setTexts(dialog, { p: error.message });
    await loadImage(findElement("img", dialog), `${path}/image`).catch(showError);
  };
  return card;
}
