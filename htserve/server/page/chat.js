// A chat is a tree of messages, so that an edit or a retry adds a version and erases nothing.
//
//   chat      { id, updatedAt, messages, leaf }: `leaf` is the id of the last message on screen
//   message   { id, parent, role, content }: `id` is its index in `messages`, and a first question's `parent` is null
//   question  also { images }, as data URLs
//   reply     also what replies.js records. Each question has at least one, so along a branch the two take turns.

export function newChat() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36); // randomUUID needs HTTPS
  return { id, updatedAt: Date.now(), messages: [], leaf: null };
}

/** Adds a message below the one with the id `parent`, and shows its branch. */
export function add(chat, parent, fields) {
  const message = { ...fields, id: chat.messages.length, parent };
  chat.messages.push(message);
  Object.assign(chat, { leaf: message.id, updatedAt: Date.now() });
  return message;
}

/** The messages from the first down to the one with this id. */
export function branch(chat, id = chat.leaf) {
  const messages = [];
  for (; id !== null; id = chat.messages[id].parent) messages.push(chat.messages[id]);
  return messages.reverse();
}

export const versionsOf = (chat, message) => chat.messages.filter((other) => other.parent === message.parent);

/** Shows this message, and the newest version of each one after it. */
export function showVersion(chat, message) {
  chat.leaf = message.id;
  const newestChild = () => chat.messages.findLast((other) => other.parent === chat.leaf);
  for (let child = newestChild(); child; child = newestChild()) chat.leaf = child.id;
}

export const titleOf = (chat) => branch(chat)[0].content.trim().slice(0, 80) || "An image";
