// The dialog that uploads an adapter from a folder, from its files, or from a tar archive.

import { adapterPath } from "../api.js";
import { askDialog } from "../dialog.js";
import { button, element } from "../dom.js";
import { counted, size, sum } from "../format.js";
import { tar } from "./tar.js";

const CONFIG = "adapter_config.json";
// Hidden files, and the state that a trainer saves to go on from, which can dwarf the adapter.
const UNUSED = /(^|\/)(\.|(optimizer|scheduler|rng_state)[^/]*$|global_step\d+\/)/;

// With `name` it uploads a version of that adapter. The result is the name, or null.
export async function askUpload(api, { name = "", patterns = ["*"] }) {
  let files = [];
  let replaced = name;
  const nameInput = element("input", { value: name, required: true, readOnly: Boolean(name) });
  const chosen = element("p.quiet", {}, "Choose the folder that training saved, or its files.");
  const progress = element("progress", { hidden: true, ariaLabel: "Upload" });
  const folderInput = element("input", { type: "file", hidden: true, webkitdirectory: true });
  const filesInput = element("input", { type: "file", hidden: true, multiple: true });
  for (const input of [folderInput, filesInput]) {
    input.onchange = () => {
      files = [...input.files];
      const bytes = sum(files.map((file) => file.size));
      chosen.textContent = `${counted(files.length, "file")}, ${size(bytes)}`;
    };
  }

  async function submit(signal) {
    const archive = pack(files);
    const wanted = nameInput.value.trim();
    if (wanted !== replaced && (await exists(api, wanted))) {
      replaced = wanted;
      throw new Error(`${wanted} exists. Press Upload again to make this its new version.`);
    }
    progress.hidden = false;
    try {
      await api.put(adapterPath(wanted), archive, signal, (sent) => {
        if (sent < 1) progress.value = sent;
        else progress.removeAttribute("value"); // the server is checking it
      });
    } finally {
      progress.hidden = true;
    }
  }

  const content = [
    element("label", {}, "Name", nameInput),
    element("p.quiet", {}, explain(name, patterns)),
    element(
      "div.row",
      {},
      button("Choose a folder", () => folderInput.click()),
      button("Choose files or a .tar", () => filesInput.click()),
    ),
    folderInput,
    filesInput,
    chosen,
    progress,
  ];
  const isDone = await askDialog({ title: "Upload an adapter", content, action: "Upload", submit });
  return isDone ? nameInput.value.trim() : null;
}

function explain(name, patterns) {
  if (name) return `Once it has been checked, every new request for ${name} goes to it.`;
  if (patterns.includes("*")) return "Requests will give this as their model.";
  return `Your key may use these names, where * is any text: ${patterns.join(", ")}`;
}

async function exists(api, name) {
  try {
    await api.get("v1/console/adapter", { name });
    return true;
  } catch (error) {
    if (error.status === 404) return false;
    throw error;
  }
}

function pack(files) {
  if (files.length === 0) throw new Error("Choose the adapter's folder or files first.");
  if (files.length === 1 && /\.tar$/i.test(files[0].name)) return files[0];
  const entries = files
    .map((file) => ({ file, path: file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name }))
    .filter(({ path }) => !UNUSED.test(path));
  const folders = entries
    .filter(({ file }) => file.name === CONFIG)
    .map(({ path }) => path.slice(0, -CONFIG.length));
  if (folders.length === 0) {
    throw new Error(
      `There is no ${CONFIG} here. Choose the folder that has it. Unpack a .zip or .gz first.`,
    );
  }
  if (!folders.includes("")) return tar(entries);
  // The adapter at the top wins over the checkpoints below it, so those need not be sent.
  const checkpoints = folders.filter((folder) => folder !== "");
  return tar(entries.filter(({ path }) => !checkpoints.some((folder) => path.startsWith(folder))));
}
