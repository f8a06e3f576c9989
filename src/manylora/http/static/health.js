// The badge and the notice that say, on every page, whether requests are being answered.

import { ApiError } from "./api.js";
import { $, setText } from "./dom.js";
import { counted } from "./format.js";

export class Health {
  #heardAt = null;

  showStatus(status) {
    this.#heardAt = new Date();
    const { fleet } = status;
    const load = `${counted(status.waiting, "request")} waiting, ${status.running} running`;
    const waiting = status.key.tenant ? `${load}, of all tenants.` : `${load}.`;
    if (status.stalled_seconds) {
      const engine = fleet ? "A replica's engine" : "The engine";
      const seconds = Math.round(status.stalled_seconds);
      this.#show("bad", "Stalled", `${engine} has made no progress for ${seconds} s: ${waiting}`);
    } else if (fleet && fleet.up === 0) {
      const cure = status.key.tenant ? "Tell the server's operator." : "The Overview says why.";
      this.#show("bad", "No replica is up", `No request can be answered. ${cure}`);
    } else if (fleet && fleet.up < fleet.size) {
      this.#show("bad", `${fleet.up} of ${fleet.size} replicas up`);
    } else if (status.is_paused) {
      this.#show("warn", "Paused", `New requests are held until a trainer resumes: ${waiting}`);
    } else {
      this.#show("good", "Serving");
    }
  }

  showFailure(error) {
    let state = "Unreachable";
    let notice = error.message;
    if (error.name === "TimeoutError") {
      state = "Not answering";
      notice = "The server does not answer.";
    } else if (error instanceof ApiError) {
      state = "Not serving";
    }
    if (this.#heardAt) {
      notice += ` The figures below are from ${this.#heardAt.toLocaleTimeString()}.`;
    }
    this.#show("bad", state, notice);
    document.body.classList.add("stale");
  }

  hide() {
    $("health").hidden = true;
    $("notice").hidden = true;
  }

  #show(tone, state, notice = "") {
    document.body.classList.remove("stale");
    Object.assign($("health"), { className: `badge ${tone}`, hidden: false });
    Object.assign($("notice"), { className: `notice ${tone}`, hidden: !notice });
    setText($("health"), state);
    setText($("notice"), notice);
  }
}
