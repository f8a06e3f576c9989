// What the server's page and the router's share. Everything that they are sent enters the page as text, never as markup.

const PATIENCE_MS = 4000;

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const message = await response.json().then(({ error }) => error.message).catch(() => `error ${response.status}`);
  // An answer to an earlier key says nothing about this one.
  if ([401, 403].includes(response.status) && !body && key === sessionStorage.getItem("key")) {
    $("login").hidden = false;
    $("login-error").textContent = !key ? "" : response.status === 401 ? "That key is wrong." : message;
    throw new Error(key ? "wrong key" : "needs a key");
  }
  throw new Error(message);
}

// Calls `update` each second. It returns the status's class and text; while it fails, the figures are marked as old.
export async function poll(update, onFailure = () => {}) {
  let heard = null;
  $("login").onsubmit = (event) => {
    event.preventDefault();
    // A header holds only ASCII; anything else would fail every later request before it is sent.
    sessionStorage.setItem("key", $("key").value.replace(/[^ -~]/g, "").trim());
    $("login-error").textContent = "";
  };
  for (;;) {
    let className, textContent;
    try {
      [className, textContent] = await update(AbortSignal.timeout(PATIENCE_MS));
      heard = new Date();
      $("login").hidden = $("stale").hidden = true;
    } catch (error) {
      const silent = ["TimeoutError", "AbortError"].includes(error.name);
      [className, textContent] = ["bad", silent ? "not answering" : error instanceof TypeError ? "unreachable" : error.message];
      $("stale").hidden = !heard;
      setText($("stale"), `The figures below are from ${heard?.toLocaleTimeString()}.`);
      onFailure();
    }
    document.body.classList.toggle("stale", !$("stale").hidden);
    $("status").className = className;
    setText($("status"), textContent);
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

// Replaces only the cells that differ, so that a click, the focus and a selection survive in the rest.
export function fill(body, items, keyOf, draw) {
  const keys = new Set(items.map(keyOf));
  const rows = new Map([...body.rows].map((row) => [row.dataset.key, row]));
  for (const [key, row] of rows) if (!keys.has(key)) row.remove();
  let next = body.firstElementChild;
  for (const item of items) {
    const drawn = draw(item);
    const row = rows.get(keyOf(item)) ?? drawn;
    row.dataset.key = keyOf(item);
    [...drawn.cells].forEach((cell, i) => cell.isEqualNode(row.cells[i]) || row.cells[i].replaceWith(cell));
    if (row === next) next = row.nextElementSibling;
    else body.insertBefore(row, next);
  }
}

export function clearErrorsOnClick(button) {
  button.onclick = () =>
    call("v1/clear_adapter_errors", {}).then(
      () => setText($("clear-error"), ""),
      (error) => setText($("clear-error"), error.message),
    );
}
