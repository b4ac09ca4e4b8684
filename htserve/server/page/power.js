// The model's state, and the buttons that change it.

import { explain, post } from "./api.js";
import { byId, fill } from "./dom.js";
import { on } from "./events.js";
import { percent, plural } from "./format.js";
import { pickedModel, stateOf } from "./models.js";
import { forPickedModel, poll, server } from "./status.js";

const ACTIONS = {
  sleep: { from: ["ready"], meanwhile: "going to sleep" },
  hibernate: { from: ["ready", "asleep"], meanwhile: "hibernating" },
  wake: { from: ["asleep", "parked"], meanwhile: "waking" },
};

let pending = null; // the action that the server has not finished yet
let failure = "";

function stateInWords() {
  const state = stateOf(pickedModel());
  const loading = server.status?.loading;
  if (pending && server.status) return pending.meanwhile;
  return state === "loading" && loading ? `${loading.stage} ${percent(loading.fraction)}` : state;
}

function draw() {
  const { status } = server;
  byId("state").dataset.state = pending ? "changing" : stateOf(pickedModel());
  fill(byId("state"), stateInWords());
  for (const [name, action] of Object.entries(ACTIONS)) {
    byId(name).disabled = Boolean(pending) || !action.from.includes(status?.state);
  }
  const nRequests = pending && status ? status.load.running + status.load.waiting : 0;
  fill(byId("power-note"), failure || (nRequests && `Letting ${plural(nRequests, "request")} finish first.`));
  byId("power-note").classList.toggle("error", Boolean(failure));
}

async function act(name) {
  [pending, failure] = [ACTIONS[name], ""];
  draw();
  await post(forPickedModel(name)).catch((error) => (failure = explain(error)));
  pending = null;
  poll();
}

for (const name of Object.keys(ACTIONS)) byId(name).addEventListener("click", () => act(name));
on(["status", "preferences"], draw);
