// Builds the page. Strings only ever become text nodes, so no name can become markup.

// `tag` may carry classes, as in "p.muted". Absent children are skipped.
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// A cell is a "td", or else its contents.
export function table(headings, rows) {
  const cell = (value) => (value?.tagName === "TD" ? value : element("td", value));
  return element(
    "table",
    element("thead", element("tr", headings.map((heading) => element("th", heading)))),
    element("tbody", rows.map((row) => element("tr", row.map(cell)))),
  );
}

// Part of a track, placed by fractions of its width.
export function segment(kind, start, width, title = "") {
  const node = element(`span.${kind}`);
  node.style.left = `${start * 100}%`;
  if (width !== null) node.style.width = `${width * 100}%`;
  node.title = title;
  return node;
}

const drawnFrom = new WeakMap();

// Redraws a section only when `data` has changed, so that selections and open menus survive.
export function section(id, data, draw) {
  let node = document.getElementById(id);
  if (!node) {
    node = Object.assign(element("section"), { id });
    document.querySelector("main").append(node);
  }
  const key = JSON.stringify(data);
  if (drawnFrom.get(node) === key) return;
  drawnFrom.set(node, key);
  const scrolled = node.querySelector(".scroll")?.scrollTop;
  node.replaceChildren(element("div", draw(data)));
  node.querySelector(".scroll")?.scrollTo(0, scrolled);
}
