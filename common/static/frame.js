// What the live pages share: calls to their server, and elements whose text stays text.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token") ?? "";

// A GET, or a POST if there is a body. A thrown error has the reply's `status`, or 0 if none came.
async function api(path, body) {
  const request = { headers: { Authorization: `Bearer ${TOKEN}` } };
  if (body !== undefined) {
    Object.assign(request, { method: "POST", body: JSON.stringify(body) });
    request.headers["Content-Type"] = "application/json";
  }
  const reply = await fetch(path, request).catch(() => null);
  if (reply?.ok) return reply.json();
  const status = reply?.status ?? 0;
  const known = {
    0: "fewfed does not answer. If it has stopped, start it again and open the address that it prints.",
    401: "This address is out of date. Open the one that fewfed printed last.",
  };
  const told = await reply?.json().catch(() => null);
  const message = known[status] ?? told?.error ?? `fewfed could not do that (status ${status}). Its terminal may say why.`;
  throw Object.assign(new Error(message), { status });
}

// el("td", { class: "quiet", onclick }, text, child). Null and false leave out an attribute or a child.
const el = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  const given = (value) => value !== null && value !== undefined && value !== false;
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element[name] = value;
    else if (given(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(given));
  return element;
}
