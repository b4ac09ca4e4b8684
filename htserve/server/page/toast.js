import { byId, element, button, iconButton } from "./dom.js";

const SHOWN_MS = 10_000;
let timer;

function dismiss() {
  byId("toast").replaceChildren();
}

/** A passing notice, with an Undo button if there is an `undo`. */
export function toast(text, undo) {
  const undoButton = undo && button(".plain", "Undo", () => (dismiss(), undo()));
  byId("toast").replaceChildren(element("p", element("span", text), undoButton, iconButton("cross", "Dismiss", dismiss)));
  clearTimeout(timer);
  timer = setTimeout(dismiss, SHOWN_MS);
}
