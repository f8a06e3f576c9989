// The search over every name that can be served.

import { $, pageAddress, setText } from "../dom.js";
import { AdapterTable, mayUpload } from "./table.js";
import { askUpload } from "./upload.js";

const PAGE_SIZE = 50;
const MAX_ROWS = 1000;
const TYPING_MS = 120;

export class AdaptersPage {
  constructor(api) {
    this.api = api;
    this.table = new AdapterTable(api, $("found"), $("found-note"));
    this.table.onResult = ({ count, data }) => {
      $("show-more").hidden = data.length >= Math.min(count, MAX_ROWS);
      const hasErrors = data.some((adapter) => adapter.errors.length);
      $("clear-errors").hidden = !hasErrors || this.table.status.fleet?.relays === false;
    };
    $("search").oninput = () => {
      this.table.text = $("search").value;
      this.table.limit = PAGE_SIZE;
      this.table.poll.start(TYPING_MS);
    };
    $("show-more").onclick = () => {
      this.table.limit = Math.min(2 * this.table.limit, MAX_ROWS);
      this.table.poll.start();
    };
    $("clear-errors").onclick = () => this.#clearErrors();
    $("upload-new").onclick = async () => {
      const name = await askUpload(api, { patterns: this.table.status.key.changeable });
      if (name) location.hash = pageAddress("adapter", { name });
    };
  }

  update(status) {
    this.table.status = status;
    $("upload-new").hidden = !mayUpload(status);
  }

  enter() {
    this.table.poll.start();
  }

  leave() {
    this.table.poll.stop();
  }

  async #clearErrors() {
    try {
      await this.api.post("v1/clear_adapter_errors", {});
      this.table.poll.start();
    } catch (error) {
      setText($("found-note"), error.message);
    }
  }
}
