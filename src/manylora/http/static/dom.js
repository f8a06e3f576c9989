// Builds the page. Whatever the server or a user says enters it as text, never as markup.

export function $(id) {
  return document.getElementById(id);
}

// `selector` is a tag with any classes, such as "p.quiet". Null children are left out.
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

export function pageAddress(page, parameters) {
  return `#/${page}?${new URLSearchParams(parameters)}`;
}

export function adapterLink(name, label = name) {
  return element("a", { href: pageAddress("adapter", { name }) }, label);
}

// These two leave alone what is unchanged, so that the focus and a selection survive a refresh.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  children.forEach((child, index) => {
    const old = node.children[index];
    if (!old) node.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (node.children.length > children.length) node.lastElementChild.remove();
}

// A column is {title, cell, kind}: `cell` gives an item's content, and `kind` is a class.
// One that has nothing in it is left out.
export function fillTable(table, allColumns, items, keyOf, classOf = () => "") {
  table.hidden = items.length === 0;
  const columns = allColumns.filter((column) =>
    items.some((item) => cellOf(column, item).textContent),
  );
  const head = table.createTHead().rows[0] ?? table.tHead.insertRow();
  const titles = columns.map(({ title, kind = "" }) => element("th", { className: kind }, title));
  setChildren(head, titles);

  const body = table.tBodies[0] ?? table.createTBody();
  const keys = new Set(items.map(keyOf));
  const rows = new Map([...body.rows].map((row) => [row.dataset.key, row]));
  for (const [key, row] of rows) {
    if (!keys.has(key)) row.remove();
  }
  let next = body.firstElementChild;
  for (const item of items) {
    const row = rows.get(keyOf(item)) ?? element("tr");
    row.dataset.key = keyOf(item);
    row.className = classOf(item);
    const cells = columns.map((column) => cellOf(column, item));
    setChildren(row, cells);
    if (row === next) next = row.nextElementSibling;
    else body.insertBefore(row, next);
  }
}

function cellOf({ title, cell, kind = "" }, item) {
  const node = element("td", { className: kind }, ...[cell(item)].flat());
  node.dataset.label = title; // a phone shows it beside the value
  return node;
}

export function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
