// The message box. Each chat has a draft, { text, images }, which is saved as it is typed.

import { branch, newChat } from "./chat.js";
import { currentChat, openChat } from "./current.js";
import { byId, element, fill, focusPrompt, iconButton, submitOnEnter } from "./dom.js";
import { on } from "./events.js";
import { count } from "./format.js";
import { toDataUrl } from "./images.js";
import { pickedModel, readsImages } from "./models.js";
import { thumbnail } from "./question.js";
import { ask, runningReply, stopReply } from "./replies.js";
import { drafts } from "./storage.js";
import { toast } from "./toast.js";

const box = byId("prompt");

const draftKey = () => currentChat()?.id ?? "new";
const draft = () => drafts.get(draftKey()) ?? { text: "", images: [] };
const changeDraft = (change) => drafts.set(draftKey(), { ...draft(), ...change });
const canSend = () => !runningReply(currentChat()) && Boolean(draft().text.trim() || draft().images.length);

function send() {
  const { text, images } = draft();
  const chat = currentChat() ?? newChat();
  drafts.delete(draftKey());
  ask(chat, chat.leaf, text.trimEnd(), images);
  openChat(chat);
}

function refusesImages() {
  if (readsImages(pickedModel())) return false;
  toast("This model reads no images, so none can be attached.");
  return true;
}

async function attach(files) {
  if (refusesImages()) return;
  for (const file of files) {
    try {
      const image = await toDataUrl(file);
      changeDraft({ images: [...draft().images, image] });
    } catch {
      toast(`${file.name} is not an image that this browser can read.`);
    }
  }
}

function attached(image, index) {
  const remove = () => changeDraft({ images: draft().images.toSpliced(index, 1) });
  return element("div", thumbnail(image), iconButton("cross", "Remove the image", remove));
}

function contextUsed(chat) {
  const used = chat && branch(chat).findLast((message) => message.usage)?.usage.total_tokens;
  const limit = pickedModel()?.max_model_len;
  return used && limit && `${count(used)} of ${count(limit)} tokens`;
}

function draw() {
  if (box.value !== draft().text) box.value = draft().text;
  fill(byId("attached"), ...draft().images.map(attached));
  byId("send").disabled = !canSend();
  byId("stop").hidden = !runningReply(currentChat());
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (canSend()) send();
});
byId("stop").addEventListener("click", () => {
  stopReply(currentChat());
  focusPrompt();
});
box.addEventListener("input", () => changeDraft({ text: box.value }));
submitOnEnter(box);

byId("attach").addEventListener("click", () => refusesImages() || byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // or the same file could not be chosen again
});
box.addEventListener("paste", ({ clipboardData }) => {
  // Spreadsheets and word processors put a picture of the selection beside its text, and the text is what is meant.
  const isFromDocument = clipboardData.types.includes("text/html") && clipboardData.getData("text/plain");
  if (clipboardData.files.length && !isFromDocument) attach([...clipboardData.files]);
});
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // the browser would leave the page for the file
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}

on(["open", "chats", "drafts"], draw);
on(["open", "chats", "status", "preferences"], () => fill(byId("context"), contextUsed(currentChat())));
on(["open"], focusPrompt);
