// Keeps the end of the chat in view, unless the user has scrolled up to read.

import { currentChat } from "./current.js";
import { byId } from "./dom.js";
import { on } from "./events.js";
import { runningReply } from "./replies.js";

const NEAR_END_PX = 32;
const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;
let lastReply;

const isNearEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;

function keepUp() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = isNearEnd();
}

function follow() {
  isFollowing = true;
  keepUp();
}

// Only scrolling up lets go, since the end also moves away by itself as a reply grows.
scroller.addEventListener("scroll", () => {
  if (isNearEnd()) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = isFollowing;
});
scroller.addEventListener("click", ({ target }) => {
  // A fold that the user opens stays under the pointer.
  if (target.matches("summary") && !runningReply(currentChat())) isFollowing = false;
});
byId("latest").addEventListener("click", follow);

const resizes = new ResizeObserver(keepUp);
resizes.observe(scroller);
resizes.observe(byId("transcript"));

on(["open"], follow);
// A reply that has just begun is what the user wants to see.
on(["chats"], () => {
  const reply = runningReply(currentChat());
  if (reply && reply !== lastReply) follow();
  lastReply = reply;
});
