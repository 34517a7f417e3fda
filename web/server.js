// Asks nodes/routes.py.

import { api } from "../../scripts/api.js";

export async function ask(route, question) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(question) };
  const response = await api.fetchApi(`/quickstep/${route}`, options);
  if (!response.ok) throw new Error(`Quickstep: ${route} answered ${response.status}`);
  return response.json();
}
