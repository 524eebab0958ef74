// Helpers that build the page's elements. They put strings only into text nodes, so a job's or a
// parameter's name can never be read as markup.

// Creates an element. `tag` may carry classes, as in "p.muted". Arrays of children are flattened,
// and children that are null, undefined, false or empty are skipped.
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// Creates a table. Each cell in `rows` is either a "td" element or the contents for one.
export function table(headings, rows) {
  const cell = (value) => (value?.tagName === "TD" ? value : element("td", value));
  return element(
    "table",
    element("thead", element("tr", headings.map((heading) => element("th", heading)))),
    element("tbody", rows.map((row) => element("tr", row.map(cell)))),
  );
}

// Creates a coloured bar for a ".track" element. `start` and `width` are fractions of the track's
// width. If `width` is null, the style sheet sets it.
export function segment(kind, start, width, title = "") {
  const node = element(`span.${kind}`);
  node.style.left = `${start * 100}%`;
  if (width !== null) node.style.width = `${width * 100}%`;
  node.title = title;
  return node;
}

const drawnFrom = new WeakMap();

// Fills the section `id` with `draw(data)`, creating the section if need be. It is redrawn only
// when `data` has changed, so that selected text and open menus survive a refresh.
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
