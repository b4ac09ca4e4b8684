// The arrows that step between the versions of a message.

import { showVersion, versionsOf } from "./chat.js";
import { byId, element, iconButton } from "./dom.js";
import { chats } from "./storage.js";

export function versionSwitch(chat, message) {
  const versions = versionsOf(chat, message);
  const place = versions.indexOf(message);

  function arrow(icon, label, version) {
    function click() {
      showVersion(chat, version);
      chats.set(chat.id, chat);
      byId(`message-${version.id}`).querySelector(".versions :enabled").focus(); // this arrow has left the page
    }
    return iconButton(icon, label, click, { disabled: !version });
  }

  if (versions.length === 1) return null;
  const previous = arrow("left", "Previous version", versions[place - 1]);
  const next = arrow("right", "Next version", versions[place + 1]);
  return element("span.versions", previous, `${place + 1} / ${versions.length}`, next);
}
