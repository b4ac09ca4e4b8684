// The system prompt, sampling and thinking. They hold for every chat.

import { byId } from "./dom.js";
import { on } from "./events.js";
import { preferences } from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];

const saved = () => preferences.get("settings") ?? {};
const thinks = () => preferences.get("think") ?? true;

export const systemPrompt = () => saved().system ?? "";

/** As fields of a request. What the user left empty is left out, so that the model's default holds. */
export function requestFields() {
  const { system, ...sampling } = saved();
  return { ...sampling, chat_template_kwargs: { enable_thinking: thinks() } };
}

function save() {
  const given = fields.filter((field) => field.value.trim() && field.validity.valid);
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  preferences.set("settings", Object.fromEntries(given.map((field) => [field.name, value(field)])));
}

function draw() {
  byId("think").ariaPressed = thinks();
  byId("open-settings").classList.toggle("marked", Object.keys(saved()).length > 0);
  byId("system-shown").hidden = !systemPrompt();
  byId("system-shown").lastChild.textContent = systemPrompt();
}

byId("open-settings").addEventListener("click", () => {
  for (const field of fields) field.value = saved()[field.name] ?? "";
  dialog.showModal();
});
form.addEventListener("input", save);
form.addEventListener("reset", () => preferences.delete("settings"));
byId("think").addEventListener("click", () => preferences.set("think", !thinks()));
on(["preferences"], draw);
