// Lets requests go in order, within the key's cap and the browser's connections.
// Tabs share the queue through localStorage, since Web Locks are missing on plain HTTP.

import { sleep } from "../poll.js";

// A browser opens six connections to a server for all of its tabs. The pages' reads need the rest.
const MAX_STREAMS = 4;
const PREFIX = "manylora-ticket:";
const RENEW_MS = 10_000;
// A crashed tab's tickets end after this. A hidden tab may renew its own only once a minute.
const LEASE_MS = 90_000;
const LOOK_MS = 1000;

export class RequestQueue {
  rights = null;
  #tab = crypto.getRandomValues(new Uint32Array(1))[0];
  #count = 0;
  #own = new Set();
  #changed = new AbortController();

  constructor() {
    addEventListener("storage", () => this.#wake());
    addEventListener("pagehide", () => this.#own.forEach((id) => this.#release(id)));
    setInterval(() => this.#own.forEach((id) => this.#renew(id)), RENEW_MS);
  }

  // `onWait` gets the reason for each wait. `work` is tried again after a 429.
  async run(work, signal, onWait) {
    const id = `${PREFIX}${Date.now()}:${String(this.#count++).padStart(9, "0")}:${this.#tab}`;
    this.#own.add(id);
    this.#renew(id);
    try {
      while (!admitted().has(id)) {
        onWait("Queued behind your other requests…");
        await sleep(LOOK_MS, AbortSignal.any([signal, this.#changed.signal]));
        signal.throwIfAborted();
      }
      return await retrying(work, signal, onWait);
    } finally {
      this.#own.delete(id);
      this.#release(id);
    }
  }

  #renew(id) {
    const { tenant, max_requests: cap } = this.rights;
    localStorage.setItem(id, JSON.stringify({ tenant, cap, until: Date.now() + LEASE_MS }));
  }

  #release(id) {
    localStorage.removeItem(id);
    this.#wake();
  }

  #wake() {
    this.#changed.abort();
    this.#changed = new AbortController();
  }
}

// The oldest tickets that fit. Every tab works out the same ones.
function admitted() {
  const ids = Object.keys(localStorage).filter((id) => id.startsWith(PREFIX));
  const running = new Set();
  const byTenant = new Map();
  for (const id of ids.sort()) {
    const ticket = JSON.parse(localStorage.getItem(id));
    if (ticket === null || ticket.until < Date.now()) {
      localStorage.removeItem(id);
      continue;
    }
    const count = byTenant.get(ticket.tenant) ?? 0;
    if (running.size < MAX_STREAMS && count < (ticket.cap ?? Infinity)) {
      running.add(id);
      byTenant.set(ticket.tenant, count + 1);
    }
  }
  return running;
}

// Other programs may be using the key too, or it may be over its rate.
async function retrying(work, signal, onWait) {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (error.status !== 429) throw error;
      const cause = error.message.replace(/ Retry.*/, "");
      onWait(`${cause} Trying again in ${error.retrySeconds} s…`);
      await sleep(1000 * error.retrySeconds, signal);
      signal.throwIfAborted();
    }
  }
}
