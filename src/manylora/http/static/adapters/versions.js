// The rows of an adapter's view: what its name points to now, and then its other versions.

import { sum } from "../format.js";

const FIXED_TARGET = /^(.+)@([0-9a-f]{64})$/s;

// A row has `model`, as a request spells it, its `share` of the name's requests, and `traffic`.
// A version of the name's own also has its `record`.
export function versionRows(adapter) {
  const shares = new Map(Object.entries(adapter.alias ?? {}));
  if (adapter.digest) shares.set(`${adapter.id}@${adapter.digest}`, 1);
  const total = sum([...shares.values()]);
  const records = new Map(adapter.versions.map((each) => [`${adapter.id}@${each.digest}`, each]));
  return [...new Set([...shares.keys(), ...records.keys()])].map((model) => {
    const [, name = model, digest] = FIXED_TARGET.exec(model) ?? [];
    return {
      model,
      name,
      digest,
      share: (shares.get(model) ?? 0) / total,
      record: records.get(model),
      traffic: trafficOf(adapter, name, digest),
    };
  });
}

function trafficOf(adapter, name, digest) {
  // A target that the key may not see answers under the alias's own name.
  const counted = Object.hasOwn(adapter.traffic, name) ? name : adapter.id;
  const traffic = {};
  for (const [each, counts] of Object.entries(adapter.traffic[counted] ?? {})) {
    if (digest && each !== digest) continue;
    for (const [field, value] of Object.entries(counts)) {
      traffic[field] = (traffic[field] ?? 0) + value;
    }
  }
  return traffic;
}
