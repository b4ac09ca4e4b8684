// Which chat is on screen. Its id is in the address, so that reloading, Back and bookmarks work.

import { emit } from "./events.js";
import { chats } from "./storage.js";

/** Undefined for a new chat, which is saved with its first question. */
export const currentChat = () => chats.get(location.hash.slice(1));

export function openChat(chat) {
  if (chat !== currentChat()) history.pushState(null, "", `#${chat?.id ?? ""}`);
  emit("open");
}

export const openNewChat = () => openChat(undefined);

addEventListener("popstate", () => emit("open"));
