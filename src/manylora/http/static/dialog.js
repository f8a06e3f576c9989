// A modal form that stays open, with the cause, if what it submits is refused.

import { button, element } from "./dom.js";

// `submit` gets a signal, which aborts if the dialog is closed. The result is whether it succeeded.
export function askDialog({ title, content, action, submit }) {
  const controller = new AbortController();
  const problem = element("p.bad", { role: "alert" });
  const confirm = element("button.primary", {}, action);
  const cancel = button("Close", () => dialog.close());
  const form = element(
    "form.stack",
    { autocomplete: "off" },
    element("h2", {}, title),
    ...content,
    problem,
    element("div.row", {}, confirm, cancel),
  );
  const dialog = element("dialog", { ariaLabel: title }, form);

  form.onsubmit = async (event) => {
    event.preventDefault();
    problem.textContent = "";
    confirm.disabled = true;
    try {
      await submit(controller.signal);
      dialog.close("done");
    } catch (error) {
      problem.textContent = error.message;
      confirm.disabled = false;
      confirm.focus();
    }
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      controller.abort();
      dialog.remove();
      resolve(dialog.returnValue === "done");
    };
  });
}
