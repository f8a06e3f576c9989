// Numbers, times and digests as the pages show them.

const COMPACT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB"];
const WHOLE_DIGEST = /(^|@)([0-9a-f]{12})[0-9a-f]{52}$/;

export function compact(number) {
  return COMPACT.format(number);
}

export function whole(number) {
  return number.toLocaleString("en");
}

export function counted(number, noun) {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(fraction) {
  return `${Number((100 * fraction).toPrecision(3))}%`;
}

export function size(bytes) {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${BYTE_UNITS[power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  return `${seconds.toFixed(1)} s`;
}

export function moment(seconds) {
  const style = { dateStyle: "medium", timeStyle: "medium" };
  return new Date(1000 * seconds).toLocaleString(undefined, style);
}

export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

// Cuts a digest, alone or in NAME@DIGEST, to the twelve digits that requests need.
export function short(model) {
  return model.replace(WHOLE_DIGEST, "$1$2");
}

// A pointer is what a name stands for: a digest, an alias's shares by target, or nothing.
export function describePointer(pointer) {
  if (pointer === null) return "";
  if (typeof pointer === "string") return short(pointer);
  const total = sum(Object.values(pointer));
  const shares = Object.entries(pointer);
  return shares.map(([target, share]) => `${short(target)} ${percent(share / total)}`).join(",\n");
}
