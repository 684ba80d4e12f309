// Builds elements, and updates the page in place. A string only ever becomes a text node.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child */

const SVG_TAGS = new Set(["svg", "path", "rect"]);
const HANDLERS = [
  "onblur",
  "onchange",
  "onclick",
  "oninput",
  "onkeydown",
  "onpointerleave",
  "onpointermove",
  "onsubmit",
];

/**
 * @param {string} spec A tag and its classes, as in `span.badge.good`.
 * @param {...(Record<string, any> | Child)} children The first may be a plain object of attributes,
 *   handlers, and `style`. An absent child keeps its place, so that `update` matches the rest.
 * @returns {HTMLElement}
 */
export function h(spec, ...children) {
  const props = children[0]?.constructor === Object ? children.shift() : {};
  const [tag, ...classes] = spec.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const name of [...classes, props.class]) if (name) element.classList.add(name);
  for (const [name, value] of Object.entries(props)) {
    if (name === "class" || value === false || value == null) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (HANDLERS.includes(name)) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    element.append(child === false || child == null ? new Comment() : child);
  }
  return element;
}

/**
 * Changes only what differs, so that focus, selection and scrolling outlast a refresh.
 * @param {Element} parent
 * @param {...Child} children
 */
export function update(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const [was, region] = [focused && identity(focused), focused?.closest("section")];
  matchChildren(parent, h("div", children));
  if (!focused || (focused.isConnected && identity(focused) === was)) return;
  // The focused control is now elsewhere, as when rows have changed their order.
  const within = region?.isConnected ? [region, parent] : [parent];
  const others = within.flatMap((it) => [...it.querySelectorAll(focused.localName)]);
  others.find((it) => identity(it) === was)?.focus({ preventScroll: true });
}

/** What tells a control from the others of its kind. @param {Element} element */
function identity(element) {
  const name = element.ariaLabel ?? element.getAttribute("name");
  const words = element.matches("a, button") && element.textContent;
  return JSON.stringify([element.closest("[data-key]")?.dataset.key, name, words]);
}

/** @param {Node} old @param {Node} fresh */
function matchChildren(old, fresh) {
  const [had, wanted] = [[...old.childNodes], [...fresh.childNodes]];
  wanted.forEach((child, index) => (had[index] ? match(had[index], child) : old.append(child)));
  had.slice(wanted.length).forEach((child) => child.remove());
}

/** @param {any} old @param {any} fresh */
function match(old, fresh) {
  // A form with another `data-form` is a new form, which keeps nothing that was typed.
  const isOther = old.nodeName !== fresh.nodeName || old.dataset?.form !== fresh.dataset?.form;
  if (isOther) return old.replaceWith(fresh);
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // Typed text stays until the page itself sets another value.
  const isSet = old.nodeName === "SELECT" || old.defaultValue !== fresh.defaultValue;
  const value = fresh.value;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The content security policy allows styles through the CSSOM alone.
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) if (old[name] !== fresh[name]) old[name] = fresh[name];
  matchChildren(old, fresh);
  if (isSet && old.value !== value) old.value = value;
}
