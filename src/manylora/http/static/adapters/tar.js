// Packs files as a tar archive. The browser reads them only as it sends them.

const BLOCK = 512;
const NAME_BYTES = 100;
const REGULAR_FILE = "0";
const LONG_NAME = "L"; // GNU's entry, whose content is the next entry's name
const OFFSETS = { mode: 100, size: 124, checksum: 148, type: 156, magic: 257 };

// An entry is {path, file}.
export function tar(entries) {
  const parts = [];
  for (const { path, file } of entries) {
    const name = new TextEncoder().encode(path);
    if (name.length > NAME_BYTES) parts.push(...member(name, LONG_NAME, new Blob([name, "\0"])));
    parts.push(...member(name, REGULAR_FILE, file));
  }
  return new Blob([...parts, new Uint8Array(2 * BLOCK)], { type: "application/x-tar" });
}

function member(name, type, content) {
  const header = new Uint8Array(BLOCK);
  const write = (field, text) => header.set(new TextEncoder().encode(text), OFFSETS[field]);
  header.set(name.subarray(0, NAME_BYTES));
  write("mode", "0000644");
  write("size", content.size.toString(8).padStart(12, "0"));
  write("type", type);
  write("magic", "ustar  ");
  write("checksum", " ".repeat(8)); // as the sum counts it
  const checksum = header.reduce((total, byte) => total + byte, 0);
  write("checksum", `${checksum.toString(8).padStart(6, "0")}\0`);
  const padding = (BLOCK - (content.size % BLOCK)) % BLOCK;
  return [header, content, new Uint8Array(padding)];
}
