// What the page keeps in the browser's Web Storage, and the notice for when it cannot.
import { byId, setText } from "./dom.js";

const PREFIX = "dunnock.";
const VERSION = 1;
const FULL =
  "This browser's storage is full, so your latest changes will not survive a reload. " +
  "Under Chats, you can download this chat and delete old ones.";
const BLOCKED =
  "This browser does not let the page save, so your changes will not survive a reload. " +
  "Under Chats, you can download a chat.";

const failures = new Map(); // This has the error of each key whose latest write failed.
const remembered = new Map();

// Even naming `localStorage` throws in a browser that blocks it.
function reading(read, otherwise) {
  try {
    return read();
  } catch {
    return otherwise;
  }
}

export function noteOutcome(key, error) {
  if (error) failures.set(key, error);
  else failures.delete(key);
  const isFull = [...failures.values()].some(({ name }) => name === "QuotaExceededError");
  setText(byId("storage-notice"), isFull ? FULL : failures.size ? BLOCKED : "");
}

export function readText(key, area = "localStorage") {
  return reading(() => window[area].getItem(PREFIX + key), null);
}

// Gives undefined for a text that is missing, damaged or of another version.
export function decode(text) {
  const stored = reading(() => JSON.parse(text), null);
  return stored?.version === VERSION ? stored.value : undefined;
}

// Gives the text that was stored, or null if the browser refused it.
export function write(key, value, area = "localStorage") {
  const text = JSON.stringify({ version: VERSION, value });
  const place = area === "localStorage" ? key : `${area} ${key}`;
  try {
    window[area].setItem(PREFIX + key, text);
    noteOutcome(place, null);
    return text;
  } catch (error) {
    noteOutcome(place, error);
    return null;
  }
}

export function erase(key) {
  reading(() => localStorage.removeItem(PREFIX + key));
  noteOutcome(key, null);
}

export function storedKeys() {
  const all = reading(() => Object.keys(localStorage), []);
  return all.filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
}

// Each browser tab has its own drafts and choices. A new one starts from those written last.
export function remember(key, value) {
  remembered.set(key, value);
  write(key, value, "sessionStorage");
  write(key, value);
}

export function retryRemembered() {
  for (const [key, value] of remembered) if (failures.has(key)) remember(key, value);
}

export function recall(key, usual) {
  const stored = decode(readText(key, "sessionStorage")) ?? decode(readText(key));
  const value = stored !== null && typeof stored === typeof usual ? stored : usual;
  write(key, value, "sessionStorage");
  return value;
}

export function keepField(key, field) {
  const property = field.type === "checkbox" ? "checked" : "value";
  field[property] = recall(key, field[property]);
  field.addEventListener("input", () => remember(key, field[property]));
}

// An id starts with the time of its making. `crypto.randomUUID` is missing over plain HTTP.
export function newId() {
  return [Date.now(), ...crypto.getRandomValues(new Uint32Array(2))].join("-");
}
