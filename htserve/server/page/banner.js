// Says what is wrong with the server, and asks for the key if that is what it wants.

import { apiKey } from "./api.js";
import { byId, fill, focusPrompt } from "./dom.js";
import { on } from "./events.js";
import { poll, server } from "./status.js";
import { preferences } from "./storage.js";

function draw() {
  const isLocked = server.fault?.state === "locked";
  const wasLocked = !byId("unlock").hidden;
  const keyRequest = apiKey() ? "Wrong key. Enter the one given to --api-key." : "This server needs its API key.";
  byId("banner").hidden = !server.fault;
  byId("unlock").hidden = !isLocked;
  fill(byId("fault"), isLocked ? keyRequest : server.fault && `${server.fault.message} The page keeps trying.`);
  if (isLocked && !wasLocked && !byId("prompt").value) byId("key").focus(); // never in the middle of a sentence
  if (wasLocked && !isLocked) focusPrompt();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  preferences.set("key", byId("key").value.trim());
  byId("unlock").reset();
  poll();
});

on(["status"], draw);
