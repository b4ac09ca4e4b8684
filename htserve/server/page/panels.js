// The saved chats and the rig. A wide screen remembers which are open; a narrow one shows one at a time, when asked.

import { byId } from "./dom.js";
import { on } from "./events.js";
import { preferences } from "./storage.js";

const wide = matchMedia("(width >= 70rem)");
const toggles = new Map(
  [...document.querySelectorAll("header [aria-controls]")].map((node) => [node.getAttribute("aria-controls"), node]),
);
let onlyOpen = null;

const isOpen = (id) => (wide.matches ? (preferences.get(`show-${id}`) ?? true) : id === onlyOpen);

function draw() {
  for (const [id, toggle] of toggles) {
    byId(id).hidden = !isOpen(id);
    toggle.ariaExpanded = isOpen(id);
  }
}

function openOnly(id) {
  onlyOpen = id;
  draw();
}

for (const [id, toggle] of toggles) {
  toggle.addEventListener("click", () => {
    if (wide.matches) preferences.set(`show-${id}`, !isOpen(id));
    else openOnly(isOpen(id) ? null : id);
  });
}
wide.addEventListener("change", draw);
on(["preferences"], draw);
on(["open"], () => openOnly(null));
