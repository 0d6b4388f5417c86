// The event timeline: its filters, its histogram and its cards.

import { fetchJson, sendRequest } from "./api.js";
import { formatCount, setTexts, findElement, formatTime } from "./dom.js";
import { createEventCard } from "./event.js";

const MIN_RELOAD_INTERVAL_MS = 2000;
const MAX_RELOAD_INTERVAL_MS = 60_000;
const MAX_CHEAP_EVENT_COUNT = 5000; // above this, the overview is reloaded at the longest interval

const section = findElement("#timeline");
const form = findElement(".filters", section);
const olderButton = findElement(".older", section);
const { camera, zone, type, span, since, until } = form.elements;

let entries = []; // { event, key, card }, newest first
let hasOlderPages = false;
let filterVersion = 0;
let lastLoad = { revision: null, at: -Infinity };
let nextOverviewMs = 0;
// The Unix time that a zoom put in each input, whose local time may occur twice. An edit clears it.
const zoomTimes = new Map();

/** Reload if the stored events have changed. A `revision` of null makes the next call reload. */
export function refreshTimeline(revision) {
  const age = performance.now() - lastLoad.at;
  if (revision === null) lastLoad.at = nextOverviewMs = -Infinity;
  else if (
    age > (revision === lastLoad.revision ? MAX_RELOAD_INTERVAL_MS : MIN_RELOAD_INTERVAL_MS)
  ) {
    lastLoad = { revision, at: performance.now() };
    loadTimeline();
  }
}

function getFilters() {
  const getSeconds = (input) =>
    zoomTimes.get(input) ?? (input.value && new Date(input.value) / 1000);
  const between = { since_s: getSeconds(since), until_s: getSeconds(until) };
  const times = span.value === "between" ? between : { last_s: span.value };
  const parameters = { camera: camera.value, zone: zone.value, type: type.value, ...times };
  return Object.fromEntries(Object.entries(parameters).filter(([, value]) => value !== ""));
}

/** Fetch, and render the response unless the filters have changed meanwhile. */
async function fetchAndRender(path, query, render) {
  const requestVersion = filterVersion;
  try {
    const response = await fetchJson(path, { ...getFilters(), ...query });
    if (requestVersion !== filterVersion) return;
    render(response);
    setTexts(section, { ".problem": "" });
  } catch (error) {
    setTexts(section, { ".problem": error.message });
  }
}

function loadTimeline() {
  fetchAndRender("events", {}, ({ events, more }) => {
    // Older pages stay, as long as they are contiguous with the newest one.
    const overlapIndex =
      hasOlderPages && more
        ? entries.findIndex((entry) => entry.event.id === events.at(-1).id)
        : -1;
    hasOlderPages = overlapIndex >= 0;
    if (!hasOlderPages) olderButton.hidden = !more;
    showEvents([
      ...events,
      ...(hasOlderPages ? entries.slice(overlapIndex + 1).map((entry) => entry.event) : []),
    ]);
  });
  if (performance.now() > nextOverviewMs) fetchAndRender("overview", {}, showOverview);
}

function showEvents(events) {
  const cards = new Map(entries.map(({ key, card }) => [key, card]));
  entries = events.map((event) => {
    const key = JSON.stringify([event, formatTime(event.start_s)]);
    return { event, key, card: cards.get(key) ?? createEventCard(event) };
  });
  findElement(".events", section).replaceChildren(...entries.map(({ card }) => card));
  findElement(".empty", section).hidden = entries.length > 0;
}

function showOverview({ since_s, until_s, counts, zones }) {
  setOptions(
    camera,
    zones.map(([name]) => name),
  );
  setOptions(
    zone,
    zones.flatMap(([name, cameraZones]) => (["", name].includes(camera.value) ? cameraZones : [])),
  );
  const step = (until_s - since_s) / counts.length;
  const maxCount = Math.max(1, ...counts);
  const bars = counts.map((count, i) => {
    const bar = document.createElement("div");
    const start = since_s + i * step;
    bar.title = `${formatCount(count, "event")} from ${formatTime(start)}`;
    bar.style.setProperty("--height", `${count && 8 + (92 * count) / maxCount}%`);
    bar.onclick = () => zoomToRange(Math.floor(start), Math.ceil(start + step));
    return bar;
  });
  findElement(".bars", section).replaceChildren(...bars);
  [...findElement(".axis", section).children].forEach((tick, i) => {
    tick.textContent = formatTime(since_s + (i * (until_s - since_s)) / 2);
  });
  const total = counts.reduce((a, b) => a + b, 0);
  setTexts(section, { ".total": `${total.toLocaleString()} began in this time` });
  nextOverviewMs = total > MAX_CHEAP_EVENT_COUNT ? performance.now() + MAX_RELOAD_INTERVAL_MS : 0;
}

function setOptions(select, names) {
  const selected = select.value;
  const values = [...new Set([...names, selected])].filter(Boolean).sort();
  if (
    values.join("/") ===
    [...select.options]
      .slice(1)
      .map((option) => option.value)
      .join("/")
  )
    return;
  select.replaceChildren(select.options[0], ...values.map((name) => new Option(name, name)));
  select.value = selected;
}

function zoomToRange(...times) {
  [since.value, until.value] = times.map((seconds) => {
    const local = seconds - new Date(seconds * 1000).getTimezoneOffset() * 60;
    return new Date(local * 1000).toISOString().slice(0, 19);
  });
  zoomTimes.set(since, times[0]).set(until, times[1]);
  span.value = "between";
  applyFilters();
}

function applyFilters(event) {
  zoomTimes.delete(event?.target);
  if (event?.target === camera) zone.value = "";
  since.hidden = until.hidden = span.value !== "between";
  hasOlderPages = false;
  nextOverviewMs = 0;
  filterVersion++;
  loadTimeline();
}

form.onchange = applyFilters;
olderButton.onclick = () => {
  const { start_s, id } = entries.at(-1).event;
  fetchAndRender("events", { before_s: start_s, before_id: id }, ({ events, more }) => {
    if (entries.at(-1)?.event.id !== id) return;
    hasOlderPages = true;
    olderButton.hidden = !more;
    showEvents([...entries.map((entry) => entry.event), ...events]);
  });
};
findElement(".export", section).onclick = async () => {
  try {
    const file = await (
      await sendRequest(`events.csv?${new URLSearchParams(getFilters())}`)
    ).blob();
    const link = { href: URL.createObjectURL(file), download: "events.csv" };
    Object.assign(document.createElement("a"), link).click();
    URL.revokeObjectURL(link.href);
  } catch (error) {
    setTexts(section, { ".problem": error.message });
  }
};
