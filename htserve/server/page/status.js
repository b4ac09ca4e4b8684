import { byId, call, element } from "./common.js";

const PARTS = {
  weights: "Weights", kv: "KV cache", states: "States", workspace: "Workspace",
  activations: "Activations", graphs: "Graphs", tables: "Tables", reserve: "Reserve",
};
const speeds = Array(60).fill(0);
let previous = null;
let drawnRanks = "";

const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

function rankBar(rank) {
  const planned = Object.values(rank.budget).reduce((sum, bytes) => sum + bytes);
  const parts = Object.entries(PARTS).map(([part, label]) => {
    const segment = element("i", part);
    segment.style.width = `${(100 * rank.budget[part]) / (rank.card_bytes ?? planned)}%`;
    segment.title = `${label}: ${size(rank.budget[part])}`;
    return segment;
  });
  const total = rank.card_bytes ? `${size(planned)} of ${size(rank.card_bytes)}` : size(planned);
  const caption = [`Rank ${rank.index} · ${rank.name}`, total].map((text) => element("span", "", text));
  return element("div", "", element("p", "caption", ...caption), element("div", "bar", ...parts));
}

function showSpeed(generated) {
  const now = performance.now();
  if (previous) {
    speeds.push(Math.max(0, (1000 * (generated - previous.generated)) / (now - previous.now)));
    speeds.shift();
  }
  previous = { generated, now };
  const top = Math.max(1, ...speeds);
  byId("speed").textContent = Math.round(speeds.at(-1));
  byId("history").setAttribute("points", speeds.map((speed, x) => `${x},${20 - (20 * speed) / top}`).join(" "));
}

function showState(state, loading) {
  byId("state").className = state;
  byId("state").textContent = loading ? `${loading.stage} ${Math.round(100 * loading.fraction)}%` : state;
  byId("ranks").className = state;
  byId("sleep").disabled = state !== "ready";
  byId("wake").disabled = state !== "asleep";
}

function show(status) {
  showState(status.state, status.loading);
  showSpeed(status.tokens.generated);
  byId("model").textContent = status.model;
  byId("acceptance").textContent = percent(status.speculation.accepted, status.speculation.drafted);
  byId("hits").textContent = percent(status.tokens.cached, status.tokens.prompt);
  byId("requests").textContent = `${status.load.running} / ${status.load.waiting}`;
  byId("context").textContent = status.context_length.toLocaleString("en");
  if (drawnRanks !== JSON.stringify(status.ranks)) { // redrawing would close an open tooltip
    drawnRanks = JSON.stringify(status.ranks);
    byId("ranks").replaceChildren(...status.ranks.map(rankBar));
  }
}

async function poll() {
  try {
    show(await (await call("status")).json());
  } catch {
    showState("unreachable");
  }
  setTimeout(poll, 1000);
}

for (const action of ["sleep", "wake"]) {
  byId(action).addEventListener("click", async () => {
    byId(action).disabled = true;
    byId("problem").textContent = "";
    await call(action, { method: "POST" }).catch((error) => (byId("problem").textContent = error.message));
  });
}
byId("legend").append(...Object.entries(PARTS).map(([part, label]) => element("li", part, label)));
poll();
