export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing from a model or a file is ever read as markup. */
export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Resolves to the response, or throws the server's own explanation. */
export async function call(route, options) {
  const url = new URL(route, location.origin + location.pathname); // fetch refuses a base that holds a password
  const response = await fetch(url, options);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}
