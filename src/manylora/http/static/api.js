// Calls the server with the session's key. Paths are relative, so that any root path works.

export class ApiError extends Error {
  constructor(status, text, retryAfter = null) {
    const error = errorIn(text);
    super(error.message ?? `The server answered with the status ${status}.`);
    this.status = status;
    this.code = error.code;
    this.param = error.param;
    this.retrySeconds = Number(retryAfter) || 1;
  }
}

function errorIn(text) {
  try {
    return JSON.parse(text).error ?? {};
  } catch {
    return {}; // a proxy's own page
  }
}

export class ConnectionError extends Error {
  constructor() {
    super("The server cannot be reached. Check that it is running, and try again.");
  }
}

export class Api {
  constructor(key) {
    this.headers = key ? { authorization: `Bearer ${key}` } : {};
  }

  async get(path, query = {}, signal = undefined) {
    return (await this.open(path, query, signal)).json();
  }

  open(path, query, signal) {
    return this.#fetch(`${path}?${new URLSearchParams(query)}`, { signal, cache: "no-store" });
  }

  post(path, body, signal, headers = {}) {
    return this.#fetch(path, {
      method: "POST",
      body: JSON.stringify(body),
      headers: { ...headers, "content-type": "application/json" },
      signal,
    });
  }

  // Unlike `fetch`, XMLHttpRequest tells how much has been sent.
  put(path, blob, signal, onProgress) {
    return new Promise((resolve, reject) => {
      const request = new XMLHttpRequest();
      request.open("PUT", path);
      for (const header of Object.entries(this.headers)) request.setRequestHeader(...header);
      request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
      request.onerror = () => reject(new ConnectionError());
      request.onabort = () => reject(signal.reason);
      request.onload = () => {
        if (request.status === 200) resolve();
        else reject(new ApiError(request.status, request.responseText));
      };
      signal.addEventListener("abort", () => request.abort());
      request.send(blob);
    });
  }

  async #fetch(path, options) {
    let response;
    try {
      const headers = { ...this.headers, ...options.headers };
      response = await fetch(path, { ...options, headers });
    } catch (error) {
      throw error instanceof TypeError ? new ConnectionError() : error;
    }
    if (response.ok) return response;
    throw new ApiError(response.status, await response.text(), response.headers.get("retry-after"));
  }
}

export function adapterPath(name) {
  return `v1/adapters/${encodeURIComponent(name)}`;
}
