// Which model is asked, and the menu that picks it.

import { button, byId, element, fill, focusPrompt, icon } from "./dom.js";
import { on } from "./events.js";
import { count, facts } from "./format.js";
import { server } from "./status.js";
import { preferences } from "./storage.js";

const withId = (id) => server.models.find((model) => model.id === id);

/** Its entry in /v1/models; undefined until the server has answered. */
export const pickedModel = () => withId(preferences.get("model")) ?? withId(server.status?.model) ?? server.models[0];

export const readsImages = (model) => model?.architecture?.input_modalities?.includes("image") ?? false;

/** /status speaks for the model that it names. Any other may have llama-server's `status` in its entry. */
export function stateOf(model) {
  if (!server.status) return server.fault?.state;
  return model?.id === server.status.model ? server.status.state : model?.status?.value;
}

function choice(model) {
  const state = stateOf(model);
  const context = model.max_model_len && `${count(model.max_model_len)} tokens of context`;
  const node = button(".plain", element("b", model.id), () => pick(model), { ariaPressed: model === pickedModel() });
  node.append(element("small", facts(state, context, readsImages(model) ? "reads images" : "text only")));
  return node;
}

function pick(model) {
  preferences.set("model", model.id);
  byId("models").hidePopover();
  focusPrompt();
}

function draw() {
  const model = pickedModel();
  byId("model").hidden = !model;
  fill(byId("model"), element("span", model?.id), icon("open"));
  fill(byId("models"), ...server.models.map(choice));
}

on(["status", "preferences"], draw);
