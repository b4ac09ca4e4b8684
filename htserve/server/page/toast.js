import { button, byId, element, iconButton } from "./dom.js";

const SHOWN_MS = 10_000;
let timer;

function dismiss() {
  byId("toast").replaceChildren();
}

/** A passing notice, with an Undo button if there is an `undo`. */
export function toast(text, undo) {
  const notice = element("p", text, undo && button(".plain", "Undo", undo), iconButton("cross", "Dismiss"));
  notice.onclick = ({ target }) => target.closest("button") && dismiss();
  byId("toast").replaceChildren(notice);
  clearTimeout(timer);
  timer = setTimeout(dismiss, SHOWN_MS);
}
