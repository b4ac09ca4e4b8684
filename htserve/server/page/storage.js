// What the browser keeps. It is IndexedDB because localStorage's 5 MB would be full after a few images.

import { emit } from "./events.js";
import { toast } from "./toast.js";

const NAMES = ["chats", "drafts", "preferences"];

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const warn = (error) => toast(`This browser is not saving your chats: ${error.message || error.name}`);

async function openDatabase() {
  const request = indexedDB.open("htserve", 1);
  request.onupgradeneeded = () => NAMES.forEach((name) => request.result.createObjectStore(name));
  return result(request);
}

const database = await openDatabase().catch(warn);

/** A map that is read from memory and written through to the database. Each change emits the store's name. */
class Store {
  #name;
  #values = new Map();
  #otherTabs;

  constructor(name) {
    this.#name = name;
    this.#otherTabs = new BroadcastChannel(`htserve.${name}`);
    this.#otherTabs.onmessage = ({ data: [key, value] }) => this.#remember(key, value);
  }

  async load() {
    if (!database) return this;
    const table = database.transaction(this.#name).objectStore(this.#name);
    const [keys, values] = await Promise.all([result(table.getAllKeys()), result(table.getAll())]);
    this.#values = new Map(keys.map((key, index) => [key, values[index]]));
    return this;
  }

  get(key) {
    return this.#values.get(key);
  }

  values() {
    return [...this.#values.values()];
  }

  set(key, value) {
    this.#write(key, value);
    this.#otherTabs.postMessage([key, value]);
    this.#remember(key, value);
  }

  delete(key) {
    this.set(key, undefined);
  }

  #remember(key, value) {
    if (value === undefined) this.#values.delete(key);
    else this.#values.set(key, value);
    emit(this.#name);
  }

  #write(key, value) {
    if (!database) return;
    const transaction = database.transaction(this.#name, "readwrite");
    const table = transaction.objectStore(this.#name);
    if (value === undefined) table.delete(key);
    else table.put(value, key);
    transaction.onabort = () => warn(transaction.error);
    transaction.commit(); // at once, since the page may be closing
  }
}

export const [chats, drafts, preferences] = await Promise.all(NAMES.map((name) => new Store(name).load()));
