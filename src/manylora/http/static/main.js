// Starts the console: reads the status each second, and shows the page that the address names.
// A page may have `enter(parameters)`, `leave()` and `update(status)`.

import { AdapterPage } from "./adapters/detail.js";
import { AdaptersPage } from "./adapters/list.js";
import { Api } from "./api.js";
import { AuditPage } from "./audit.js";
import { $ } from "./dom.js";
import { Health } from "./health.js";
import { OverviewPage } from "./overview.js";
import { PlaygroundPage } from "./playground/playground.js";
import { Poll } from "./poll.js";
import { Session } from "./session.js";
import { UsagePage } from "./usage.js";

const PATIENCE_MS = 4000;

class Console {
  session = new Session();
  api = new Api(this.session.key);
  health = new Health();
  pages = new Map([
    ["overview", new OverviewPage(this.api)],
    ["playground", new PlaygroundPage(this.api)],
    ["adapters", new AdaptersPage(this.api)],
    ["adapter", new AdapterPage(this.api)],
    ["usage", new UsagePage(this.api)],
    ["audit", new AuditPage(this.api)],
  ]);
  current = null;

  start() {
    addEventListener("hashchange", () => {
      if (this.current === null) return;
      this.navigate();
      $(this.current).querySelector("h1").focus();
    });
    const read = () => this.readStatus();
    new Poll({ read, onError: (error) => this.fail(error), intervalMs: 1000 }).start();
  }

  async readStatus() {
    const status = await this.api.get("v1/console/status", {}, AbortSignal.timeout(PATIENCE_MS));
    this.session.accept(status.key.tenant);
    this.health.showStatus(status);
    // An endpoint picker's port only reports.
    document.body.classList.toggle("reports-only", status.fleet?.relays === false);
    for (const page of this.pages.values()) page.update?.(status);
    if (this.current === null) this.navigate();
  }

  fail(error) {
    this.pages.get("overview").interrupt();
    if (error.status === 401) {
      this.health.hide();
      this.session.refuse();
    } else {
      this.health.showFailure(error);
    }
  }

  navigate() {
    this.session.claimAddress();
    const [path, query] = location.hash.slice("#/".length).split("?");
    this.pages.get(this.current)?.leave?.();
    this.current = this.pages.has(path) ? path : "overview";
    for (const name of this.pages.keys()) $(name).hidden = name !== this.current;
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash.startsWith(`#/${this.current}`) ? "page" : null;
    }
    document.body.dataset.page = this.current;
    this.pages.get(this.current).enter(new URLSearchParams(query));
  }
}

new Console().start();
