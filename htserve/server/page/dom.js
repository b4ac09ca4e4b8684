export const byId = (id) => document.getElementById(id);

/** A finger and an on-screen keyboard, which has no Shift+Enter and covers half of the page when it opens. */
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** As in `element("p.note", "text")`. Strings become text nodes, never markup, and falsy children are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children.filter(Boolean));
  return node;
}

export function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const icon = (name) => svgElement("svg", {}, svgElement("use", { href: `#icon-${name}` }));

export function button(selector, label, onclick, properties) {
  return Object.assign(element(`button${selector}`, label), { type: "button", onclick }, properties);
}

export function iconButton(name, label, onclick, properties) {
  return button(".icon", icon(name), onclick, { ariaLabel: label, title: label, ...properties });
}

const buttonsOf = (node) => (node.nodeName === "BUTTON" ? [node] : (node.querySelectorAll?.("button") ?? []));

/** Like `replaceChildren`, but a child that looks the same stays, and so do the focus and the selection in it.
 * Its buttons then do what the new ones would. */
export function fill(parent, ...children) {
  const wanted = children.filter(Boolean).map((child) => (typeof child === "string" ? new Text(child) : child));
  wanted.forEach((child, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(child);
    else if (!present.isEqualNode(child)) present.replaceWith(child);
    else buttonsOf(present).forEach((kept, nth) => (kept.onclick = buttonsOf(child)[nth].onclick));
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari reports an input method's Enter so
    if (event.key !== "Enter" || event.shiftKey || isComposing || isTouch()) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

export function focusPrompt() {
  if (!isTouch()) byId("prompt").focus();
}
