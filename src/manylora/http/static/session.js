// The key. Any change of it loads the page afresh, so that nothing of the last key's is left.

import { $, setText } from "./dom.js";

const STORED_KEY = "manylora-key";
const SIGNED_IN_AT = "manylora-signed-in-at";

export class Session {
  key = sessionStorage.getItem(STORED_KEY);
  #tenant = undefined; // until the server has accepted the key
  #otherTabs = new BroadcastChannel("manylora-sign-out");

  constructor() {
    $("sign-in").onsubmit = (event) => {
      event.preventDefault();
      // A header holds only ASCII, and a pasted key often has an invisible character.
      this.#restartWith(
        $("key")
          .value.replace(/[^ -~]/g, "")
          .trim(),
      );
    };
    $("sign-out").hidden = !this.key;
    $("sign-out").onclick = () => {
      this.#otherTabs.postMessage(this.key);
      this.#restartWith(null);
    };
    this.#otherTabs.onmessage = (event) => {
      if (event.data === this.key) this.#restartWith(null);
    };
    addEventListener("pageshow", () => {
      // The Back button can bring a page back whole, from before a change of key.
      if (sessionStorage.getItem(STORED_KEY) !== this.key) location.reload();
    });
  }

  accept(tenant) {
    if (this.#tenant !== undefined && this.#tenant !== tenant) this.#restartWith(this.key);
    this.#tenant = tenant;
    this.#showSignIn(false);
    setText($("who"), tenant || (this.key ? "operator" : ""));
  }

  // An address may name an adapter, so Back must not bring up one from an earlier key's visit.
  claimAddress() {
    const mark = { signedInAt: sessionStorage.getItem(SIGNED_IN_AT) };
    const isOthers = history.state && history.state.signedInAt !== mark.signedInAt;
    // Links within the page are relative to its base, whose address has the final slash.
    history.replaceState(mark, "", new URL(isOthers ? "" : location.hash, document.baseURI));
  }

  refuse() {
    const wasAsking = !$("sign-in").hidden;
    this.#showSignIn(true);
    $("sign-out").hidden = true;
    setText($("who"), "");
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    if (this.#tenant !== undefined) {
      setText($("sign-in-error"), "Your key is no longer accepted. Enter another.");
    } else if (this.key) {
      setText($("sign-in-error"), "That key is wrong. Check it, or ask the server's operator.");
    }
    if (!wasAsking) $("key").focus();
  }

  #showSignIn(isShown) {
    $("sign-in").hidden = !isShown;
    $("sign-out").hidden = !this.key;
    document.querySelector("main").hidden = isShown;
    document.querySelector("nav").hidden = isShown;
  }

  #restartWith(key) {
    if (key) sessionStorage.setItem(STORED_KEY, key);
    else sessionStorage.removeItem(STORED_KEY);
    sessionStorage.setItem(SIGNED_IN_AT, Date.now());
    // A link that was opened before any sign-in is kept.
    if (history.state) history.replaceState(null, "", document.baseURI);
    location.reload();
  }
}
