// The contents of files that are attached and not yet sent. They are too large for `sessionStorage`.
//
// IndexedDB outlasts a tab, so a key says when and by which tab it was made.

import { newId } from "./ids.js";
import { noteUnsaved, recall, remember, warnUnsaved } from "./storage.js";

const STORE = "files";
const ORPHAN_MS = 7 * 24 * 3600_000;
const tab = recall("tab") ?? newId("tab");
const memory = new Map();
let database;

remember("tab", tab);

/** Returns the key under which `readFile` gives `data`. */
export function keepFile(name, data) {
  const key = `${Date.now()}/${tab}/${newId("file")}`;
  memory.set(key, data);
  noteUnsaved(key, true);
  transact((store) => store.put(data, key)).then(
    () => noteUnsaved(key, false),
    () => warnUnsaved(name),
  );
  return key;
}

/** `undefined` if the browser has lost it. */
export async function readFile(key) {
  return memory.get(key) ?? transact((store) => store.get(key)).catch(() => undefined);
}

export async function dropFiles(keys) {
  for (const key of keys) {
    memory.delete(key);
    noteUnsaved(key, false);
  }
  if (keys.length) await transact((store) => keys.map((key) => store.delete(key))).catch(() => {});
}

export const dropOwnFiles = () => dropWhere((_, owner) => owner === tab);
export const dropOrphanFiles = () => dropWhere((time, owner) => owner !== tab && time < Date.now() - ORPHAN_MS);

async function dropWhere(isUnwanted) {
  const keys = await transact((store) => store.getAllKeys()).catch(() => []);
  await dropFiles(keys.filter((key) => isUnwanted(...key.split("/"))));
}

async function transact(action) {
  database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("tercet");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const transaction = (await database).transaction(STORE, "readwrite");
  const request = action(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
