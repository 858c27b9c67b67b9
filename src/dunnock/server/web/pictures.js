// Pictures, by id. They are kept in IndexedDB, since one photograph could fill Web Storage.
import { element } from "./dom.js";
import { newId, noteOutcome, readText, storedKeys } from "./storage.js";

const STORE = "pictures";
const VERSION = 1;
const DAY_MS = 24 * 60 * 60 * 1000;

const urls = new Map(); // Each is a data URL of the file as it is.
let database;

function connect() {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("dunnock", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
}

async function transact(mode, act) {
  const transaction = (await (database ??= connect())).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

// Gives the picture's id. If the browser will not store it, it lasts as long as the page.
export async function addPicture(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  if (reader.error) throw new Error(`${file.name} cannot be read.`);
  const id = newId();
  urls.set(id, reader.result);
  await transact("readwrite", (store) => store.put(reader.result, id)).then(
    () => noteOutcome(STORE, null),
    (error) => noteOutcome(STORE, error),
  );
  return id;
}

// Gives undefined for a picture that the browser has lost.
export async function pictureUrl(id) {
  return urls.get(id) ?? transact("readonly", (store) => store.get(id)).catch(() => undefined);
}

export function picture(id, index) {
  const image = Object.assign(element("img"), { alt: `Picture ${index + 1}` });
  pictureUrl(id).then((url) => {
    if (url?.startsWith("data:image/")) image.src = url;
    else
      image.replaceWith(
        element("span", "hint", `${image.alt} is no longer stored, and is not sent.`),
      );
  });
  return image;
}

// Deletes those of `ids` that no stored chat or draft uses.
export async function dropPictures(ids) {
  if (!ids.length) return;
  const texts = [...storedKeys().map((key) => readText(key)), readText("draft", "sessionStorage")];
  for (const id of ids.filter((each) => !texts.some((text) => text?.includes(each)))) {
    await transact("readwrite", (store) => store.delete(id)).catch(() => {}); // The next sweep retries.
  }
}

// A recent picture is spared, as it may be in another tab's draft.
export async function sweepPictures() {
  const ids = await transact("readonly", (store) => store.getAllKeys()).catch(() => []);
  await dropPictures(ids.filter((id) => Date.now() - parseInt(id, 10) > DAY_MS));
}
