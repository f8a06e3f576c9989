// Repeats a read for as long as its page is in view.

// A slow read, such as a search of 100,000 names, may take a twentieth of the server's time.
const REST_PER_READ = 20;
const LONGEST_REST_MS = 30_000;

// It ends early, and quietly, when the signal aborts.
export function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    const timer = setTimeout(end, signal.aborted ? 0 : milliseconds);
    signal.addEventListener("abort", end);
    function end() {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      resolve();
    }
  });
}

export class Poll {
  #controller = new AbortController();

  // `read` gets a signal, which aborts when its answer is no longer wanted.
  // If it returns true, the next read comes soon, however long this one took.
  constructor({ read, onError, intervalMs, isCostly = false }) {
    Object.assign(this, { read, onError, intervalMs, isCostly });
  }

  // Starting again gives up the read that is under way.
  async start(delayMs = 0) {
    this.stop();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    await sleep(delayMs, signal);
    while (!signal.aborted) {
      const started = performance.now();
      let isUrgent = false;
      try {
        isUrgent = await this.read(signal);
      } catch (error) {
        if (!signal.aborted) this.onError(error);
      }
      await sleep(this.#restAfter(isUrgent ? 0 : performance.now() - started), signal);
      while (document.hidden && !signal.aborted) await sleep(this.intervalMs, signal);
    }
  }

  stop() {
    this.#controller.abort();
  }

  #restAfter(milliseconds) {
    if (!this.isCostly) return this.intervalMs;
    return Math.max(this.intervalMs, Math.min(REST_PER_READ * milliseconds, LONGEST_REST_MS));
  }
}
