// Building the page. A string only ever becomes a text node, so nothing is parsed as markup.

export const byId = (id) => document.getElementById(id);

/** `kind` is a tag and its classes, as in "li.device.blamed". Empty children are left out. */
export function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat().filter(Boolean));
  return node;
}

export function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const shown = new WeakMap();

/** Rebuilds only when the facts change, which keeps the reader's selection and focus. */
export function show(node, facts, build = (text) => text) {
  const key = JSON.stringify(facts);
  if (shown.get(node) === key) return;
  shown.set(node, key);
  node.replaceChildren(...[build(facts)].flat().filter(Boolean));
}

export function number(value) {
  const digits = value < 10 ? 1 : 0;
  return value.toLocaleString("en", { maximumFractionDigits: digits });
}

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** As a figure and its unit. */
export function duration(seconds) {
  if (seconds < 0.001) return [number(seconds * 1e6), "µs"];
  return seconds < 1 ? [number(seconds * 1e3), "ms"] : [number(seconds), "s"];
}

export function button(label, onClick) {
  const node = withAttributes(element("button", label), { type: "button" });
  node.addEventListener("click", onClick);
  return node;
}

export function copyButton(what, getText) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(getText())) ? "Copied" : "Not allowed";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return withAttributes(node, { "aria-label": `Copy ${what}` });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another machine has only the old way.
  const [focused, box] = [document.activeElement, element("textarea", text)];
  byId("composer").append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused.focus();
  return isCopied;
}
