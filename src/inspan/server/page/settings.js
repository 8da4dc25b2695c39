// The chat's settings. An empty field leaves the choice to the model.

import { byId, element, show } from "./dom.js";
import { forGood } from "./storage.js";

const [form, toggle, models] = ["settings", "show-settings", "models"].map(byId);
const fields = [...form.querySelectorAll("[name]")];
let modelOf = new Map();

export const systemPrompt = () => form.elements.system.value.trim();

export function chosenFields() {
  const numbers = fields.filter((field) => field.type === "number" && field.value);
  const sampling = Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber]));
  return { ...sampling, ...(models.length > 1 && { model: models.value }) };
}

/** Points at the field at fault, if there is one. */
export function areValid() {
  if (!form.checkValidity()) setOpen(true);
  return form.reportValidity();
}

/** The model that the chosen name stands for, unless the server has only one. */
export const chosenModel = () => (new Set(modelOf.values()).size > 1 ? modelOf.get(models.value) : null);

export const forgetModels = () => modelOf.clear();

export function choose(name) {
  models.value = name;
  models.dispatchEvent(new Event("change"));
}

/** Each pair is a name, and the first name of the model that it stands for. */
export function offerModels(pairs) {
  modelOf = new Map(pairs);
  const names = [...modelOf.keys()];
  const chosen = forGood.load("model");
  byId("model-choice").hidden = names.length < 2;
  show(models, names, () =>
    names.map((name) => Object.assign(element("option", name), { value: name, selected: name === chosen })),
  );
}

function setOpen(isOpen) {
  form.hidden = !isOpen;
  toggle.setAttribute("aria-expanded", isOpen);
}

const markChanged = () => toggle.classList.toggle("changed", fields.some((field) => field.value));

const saved = forGood.load("settings") ?? {};
for (const field of fields) field.value = saved[field.name] ?? "";
markChanged();

toggle.addEventListener("click", () => setOpen(form.hidden));
models.addEventListener("change", () => forGood.save("model", models.value));
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  forGood.save("settings", Object.fromEntries(fields.map((field) => [field.name, field.value])));
  markChanged();
});
