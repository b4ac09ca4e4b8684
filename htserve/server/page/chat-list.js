// The saved chats: finding, opening and deleting one, and starting another.

import { titleOf } from "./chat.js";
import { currentChat, openChat, openNewChat } from "./current.js";
import { byId, element, fill, focusPrompt, iconButton } from "./dom.js";
import { on } from "./events.js";
import { runningReply, stopReply } from "./replies.js";
import { chats, drafts } from "./storage.js";
import { toast } from "./toast.js";

function remove(id) {
  const [chat, draft] = [chats.get(id), drafts.get(id)];
  const wasOpen = chat === currentChat();
  stopReply(chat);
  chats.delete(id);
  drafts.delete(id);
  if (wasOpen) openNewChat();
  focusPrompt(); // the button that had the focus is gone
  toast("Chat deleted.", () => {
    chats.set(id, chat);
    drafts.set(id, draft);
    if (wasOpen) openChat(chat);
  });
}

function row(chat) {
  const link = Object.assign(element("a", titleOf(chat)), { href: `#${chat.id}`, dir: "auto" });
  if (chat === currentChat()) link.ariaCurrent = "page";
  const click = ({ detail: nClicks }) => nClicks < 2 && remove(chat.id); // a second would land on the next chat
  const deleteButton = iconButton("cross", `Delete “${titleOf(chat)}”`, click);
  return element("li", runningReply(chat) && element("i.pulse"), link, deleteButton);
}

function draw() {
  const sought = byId("search").value.trim().toLowerCase();
  const matches = (chat) => !sought || chat.messages.some((message) => message.content.toLowerCase().includes(sought));
  const found = chats
    .values()
    .filter(matches)
    .sort((a, b) => b.updatedAt - a.updatedAt);
  const nothing = !found.length && element("li.none", sought ? "No chat has these words." : "No chats yet.");
  fill(byId("chat-list"), ...found.map(row), nothing);
  document.title = currentChat() ? `${titleOf(currentChat())} · htserve` : "htserve";
}

byId("new-chat").addEventListener("click", () => {
  const left = currentChat()?.id;
  openNewChat();
  const isListShown = !byId("chats").hidden; // in which case the way back is plain to see
  if (left && !isListShown) toast("The last chat is saved.", () => openChat(chats.get(left)));
});
byId("search").addEventListener("input", draw);
on(["open", "chats"], draw);
