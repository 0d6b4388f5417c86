// Keeps the page connected, and dispatches each update to its camera's card.

import { streamUpdates, storeToken } from "./api.js";
import { CameraCard } from "./camera.js";
import { setTexts, findElement, sleep } from "./dom.js";
import { openEditor, refreshEditor } from "./editor.js";
import { refreshTimeline } from "./timeline.js";

const RETRY_DELAY_MS = 1000;
const HELIX_PERIOD_MS = 14_000;
const HELIX_FRAME_MS = 50;

const cards = new Map();
const login = findElement("#login");
const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");
const getVisibleCards = () => [...cards.values()].filter((card) => card.isVisible);

const visibilityObserver = new IntersectionObserver(
  (changes) =>
    changes.forEach(({ target, isIntersecting }) => (target.card.isVisible = isIntersecting)),
  { rootMargin: "200px" },
);

function syncCards(names) {
  for (const [name, card] of cards) {
    if (names.includes(name)) continue;
    visibilityObserver.unobserve(card.element);
    card.element.remove();
    cards.delete(name);
  }
  for (const name of names.filter((name) => !cards.has(name))) {
    const card = new CameraCard(name);
    cards.set(name, card);
    findElement(".edit", card.element).onclick = () => openEditor(card);
    visibilityObserver.observe(
      findElement("#cameras").appendChild(Object.assign(card.element, { card })),
    );
  }
}

async function handleUpdate({ cameras, parts, revision }) {
  showConnectionState("online", "connected");
  findElement("main").hidden = false;
  login.hidden = true;
  syncCards(cameras);
  await Promise.all(parts.map((part) => cards.get(part.camera).applyPart(part)));
  refreshEditor();
  refreshTimeline(revision);
}

function showConnectionState(state, text) {
  findElement("#link").dataset.state = state;
  setTexts(document, { "#link": text });
  document.body.classList.toggle("lost", state !== "online");
}

async function promptForToken() {
  showConnectionState("connecting", "locked");
  setTexts(login, { ".problem": !login.hidden && "That is not the token." });
  findElement("main").hidden = true;
  login.hidden = false;
  login.token.select();
  await new Promise((resolve) => (login.onsubmit = resolve));
  storeToken(login.token.value.replace(/[^!-~]/g, "")); // pasted text may have spaces
}

login.addEventListener("submit", (event) => event.preventDefault());

setInterval(() => {
  const angle = reducedMotion.matches ? 0 : (2 * Math.PI * performance.now()) / HELIX_PERIOD_MS;
  if (!document.hidden) getVisibleCards().forEach((card) => card.rotateHelix(angle));
}, HELIX_FRAME_MS);

while (true) {
  try {
    while (document.hidden) await new Promise((resolve) => (document.onvisibilitychange = resolve));
    refreshTimeline(null);
    await streamUpdates(() => getVisibleCards().map((card) => card.name), handleUpdate);
  } catch (error) {
    if (error.status === 401) {
      await promptForToken();
    } else {
      showConnectionState("offline", error.status ? error.message : "connection lost, retrying");
      await sleep(RETRY_DELAY_MS);
    }
  }
}
