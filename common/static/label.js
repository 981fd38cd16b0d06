// The labelling page. It shows nothing as done until the server, which saves first, has answered.
"use strict";

const KEYED = 9; // classes that have a digit. Of more, the digits go to the row's likeliest.
const MATCHES = 8;
const TAB = (sessionStorage.tab ??= String(Math.random()));

let state = null; // of the labelling, as the server last gave it
let row = null; // on the desk, with the list that it was opened `from`
let choices = []; // the classes under the digits
let matches = [], matchAt = 0;
let list = { which: null, query: "" };
let busy = false, lost = false, requests = 0;
const done = []; // this tab's changes, to undo

const names = () => state.classes.map(([name]) => name);
const plain = (name) => name.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").trim();
const empty = (title, ...rest) => el("p", { class: "empty" }, title && el("strong", {}, title), ...rest);

// Draws only what has changed, and keeps the keyboard's place.
function draw(id, basis, content) {
  const element = byId(id), key = JSON.stringify(basis);
  if (element.drawn === key) return;
  const at = [...element.querySelectorAll("button")].indexOf(document.activeElement);
  element.drawn = key;
  element.replaceChildren(...[content()].flat().filter(Boolean));
  if (at >= 0) (element.querySelectorAll("button")[at] ?? byId("desk")).focus({ preventScroll: true });
}

function notice(id, text) {
  byId(id).hidden = !text;
  if (byId(id).textContent !== (text || "")) byId(id).textContent = text || "";
}

// Actions

// One at a time: a key that is pressed meanwhile would fall on a row that nobody has seen.
async function act(work, failed = (error) => notice("trouble", error.message)) {
  if (busy) return;
  busy = true;
  requests++;
  byId("desk").classList.add("busy");
  try {
    await work();
    notice("trouble", null);
  } catch (error) {
    lost = [0, 401].includes(error.status);
    await failed(error);
  } finally {
    busy = false;
    byId("desk").classList.remove("busy");
    if (state) drawAll();
  }
}

async function change(path, body, said) {
  const reply = await api(path, body).catch((error) => {
    byId("said").textContent = "";
    throw Object.assign(error, { message: `Not saved. ${error.message}` });
  });
  state = reply.status;
  done.push({ change: reply.change, said });
  byId("said").replaceChildren(el("span", { class: "good" }, "✓ Saved. "), said);
  loadList();
}

function show(reply, from = null) {
  state = reply.status;
  row = reply.row && { ...reply.row, from };
  choose();
  find("");
  byId("row").scrollTop = 0;
}

const next = async () => show(await api("/api/next", { tab: TAB }));
const load = async (key, from) => show(await api(`/api/row?key=${key}`), from);
const reload = async () => row && (row = { ...(await api(`/api/row?key=${row.key}`)).row, origin: row.origin, from: row.from });
const toDesk = () => (byId("desk").focus({ preventScroll: true }), byId("desk").scrollIntoView({ block: "nearest" }));
const openRow = (key, from) => act(async () => (await load(key, from), toDesk()));

async function nextDoubtful(but) {
  const found = (await api("/api/rows?which=doubtful")).rows.find((each) => each.key !== but);
  await (found ? load(found.key, "doubtful") : next());
}

function give(label, isNew = false) {
  if (!row) return;
  const { key, origin, label: was, from } = row;
  const failed = async (error) => {
    notice("trouble", error.message);
    if (error.status === 400) await reload().catch(() => next()).catch(() => {});
  };
  act(async () => {
    const said = label === null ? "Skipped a row." : `Labelled “${label}”.`;
    if (label !== null || !was) await change("/api/label", { key, label, origin, was, new: isNew }, said);
    row = null;
    toDesk();
    await (from === "doubtful" ? nextDoubtful(key) : next());
  }, failed);
}

function undo() {
  if (!done.length) return;
  act(async () => {
    const last = done.at(-1);
    const reply = await api("/api/undo", { change: last.change }).catch((error) => {
      if (error.status === 400) done.pop();
      throw error;
    });
    done.pop();
    byId("said").textContent = `Undone: ${last.said}`;
    if (reply.row) show(reply);
    else await classesChanged(reply.status);
    toDesk();
    loadList();
  });
}

async function classesChanged(newState = state) {
  state = newState;
  await reload();
  choose();
}

function secondLook() {
  pick("doubtful");
  if (state.doubtful) act(async () => (await nextDoubtful(), toDesk()));
}

function finish() {
  const copy = (command) => async (event) => {
    await navigator.clipboard.writeText(command);
    event.target.textContent = "Copied";
  };
  const step = ({ text, command }) => [
    el("p", {}, text),
    el("div", { class: "command" }, el("pre", {}, command), el("button", { onclick: copy(command) }, "Copy")),
  ];
  const ending = (title, content) => {
    byId("ending-title").textContent = title;
    byId("steps").replaceChildren(...content);
    byId("ending").showModal();
  };
  act(async () => {
    const steps = await api("/api/finish", {});
    const again = el("p", { class: "quiet" }, "If you label more, choose Finish again before you train.");
    ending(`${counted(state.labelled, "label")}, ready to train`, [...steps.flatMap(step), again]);
  }, (error) => ending("Not ready to train", [el("p", {}, error.message)]));
}

// The desk

// What the digits and Enter mean is settled when a row appears, and does not shift under a hand.
function choose() {
  const all = names(), guessed = (row?.guesses ?? []).map(([name]) => name).filter((name) => all.includes(name));
  const commonest = state.classes.toSorted((a, b) => b[1] - a[1]).map(([name]) => name);
  const likely = [row?.label, row?.suggested, ...guessed, ...commonest].filter((name) => all.includes(name));
  choices = all.length > KEYED ? [...new Set(likely)].slice(0, KEYED) : all;
}

const guess = () => [row?.label ?? row?.guesses[0]?.[0]].find((name) => choices.includes(name));

function drawDesk() {
  const waiting = !row && (!state.ready || state.labelled + state.skipped + state.unusable < state.rows);
  byId("controls").hidden = !row;
  byId("undo").hidden = !done.length;
  byId("why").textContent = row ? reason() : "";
  byId("about").textContent = row?.about.map(([name, cell]) => `${name}: ${cell}`).join(" · ") ?? "";
  byId("finder").placeholder = state.classes.length ? "Type a class, old or new" : "Type a class, then Enter";
  draw("row", [row?.key, waiting, !row && [state.encoded[0] > 0, state.skipped]], () => {
    if (row) return rowContent(row);
    if (waiting) {
      const doing = state.encoded[0] ? "Reading the first rows." : "Loading the model. The first time, it may have to be fetched.";
      return empty("Finding the rows most worth a label", doing, el("progress", { "aria-label": "Loading" }));
    }
    if (state.unusable >= state.rows) return empty("No row can be read", "Check that the pictures are where their paths say.");
    return empty("No row is left", `${state.skipped ? "You can go back to those that you skipped. " : ""}Finish gives the command that trains.`);
  });
  const chances = new Map(row?.guesses);
  draw("choices", [choices, guess(), row?.guesses], () => choices.map((name, at) =>
    el("button", { class: name === guess() ? "choice guess" : "choice", onclick: () => give(name), "aria-keyshortcuts": at + 1 },
      el("kbd", {}, at + 1), el("span", { class: "name" }, name),
      chances.get(name) >= 0.05 && quiet(percent(Math.min(chances.get(name), 0.99))),
      name === guess() && el("kbd", { title: "Enter" }, "↵"))));
}

function reason() {
  if (row.label) return `Labelled “${row.label}”.${row.suggested ? ` The other labels suggest “${row.suggested}”.` : ""}`;
  if (row.from) return "Not labelled yet";
  if (row.origin === "random") return state.fault ? "Drawn at random" : "Drawn at random, to measure accuracy";
  return "Picked because many rows are like it";
}

function find(typed) {
  byId("finder").value = typed;
  const loose = (name) => plain(name).replace(/[_-]/g, " "), wanted = loose(typed);
  const likely = (name) => (choices.includes(name) ? choices.indexOf(name) : KEYED);
  const rank = (name) => [
    plain(name) === plain(typed), loose(name).startsWith(wanted), loose(name).includes(` ${wanted}`),
    wanted.split(" ").every((word) => loose(name).includes(word)),
  ].indexOf(true);
  const found = plain(typed) ? names().filter((name) => rank(name) >= 0) : [];
  found.sort((a, b) => rank(a) - rank(b) || likely(a) - likely(b));
  matches = found.slice(0, MATCHES).map((name) => ({ name, isNew: false }));
  if (plain(typed) && (!found.length || rank(found[0]) > 0)) matches.push({ name: typed.trim(), isNew: true });
  highlight(0);
}

function highlight(at) {
  matchAt = matches.length && (at + matches.length) % matches.length;
  const counts = new Map(state.classes);
  byId("matches").replaceChildren(...matches.map(({ name, isNew }, place) =>
    el("li", {
      id: `match-${place}`, role: "option", "aria-selected": String(place === matchAt),
      onmousedown: (event) => event.preventDefault(), onclick: () => give(name, isNew),
    }, el("span", {}, name), quiet(isNew ? "new class" : counted(counts.get(name) ?? 0, "label")))));
  byId("matches").hidden = !matches.length;
  byId("finder").setAttribute("aria-expanded", matches.length > 0);
  byId("finder").setAttribute("aria-activedescendant", matches.length ? `match-${matchAt}` : "");
}

// Beside the desk

function drawAll() {
  const [encoded, total] = state.encoded;
  byId("encoding").hidden = encoded >= total || Boolean(state.fault);
  byId("encoded").textContent = `Encoded ${encoded.toLocaleString("en")} of ${counted(total, "row")}`;
  Object.assign(byId("bar"), { max: total, value: encoded });
  notice("fault", state.fault && `The model cannot help just now, but you can still label rows. ${state.fault}`);
  drawDesk();
  drawEstimate();
  drawClasses();
  const unread = state.unusable ? [`Left out ${counted(state.unusable, "row")} that cannot be read.`] : [];
  draw("notes", [state.notes, unread], () => [...state.notes, ...unread].map((note) => el("p", {}, note)));
  for (const tab of byId("tabs").children) {
    tab.setAttribute("aria-pressed", tab.dataset.list === list.which);
    tab.querySelector("b")?.replaceChildren(state[tab.dataset.list] ? state[tab.dataset.list].toLocaleString("en") : "");
  }
  if (!list.which && state.ready) pick(state.classes.length || state.fault ? "labelled" : "groups");
}

function drawEstimate() {
  const { estimate, checks: [checks, fewest, every] } = state;
  const box = (kind, from, to, y, height) =>
    svg("rect", { class: kind, x: `${100 * from}%`, width: `${100 * (to - from)}%`, y, height, rx: 2 });
  draw("estimate", [estimate, checks], () => {
    if (!estimate) {
      const how = `One row in ${every} is drawn at random, to test the model. An estimate needs ${fewest} of those${checks ? `, and it has ${checks}` : ""}.`;
      return [el("div", { class: "quiet" }, "Not known yet."), el("p", { class: "quiet" }, how)];
    }
    const { accuracy, low, high } = estimate, at = Math.min(accuracy, 0.985);
    return [
      el("div", { class: "figure" }, `${percent(low)} to ${percent(high)}`),
      svg("svg", { class: "gauge", "aria-hidden": "true" },
        box("whole", 0, 1, 5, 4), box("interval", low, high, 3, 8), box("point", at, at + 0.015, 0, 14)),
      el("p", { class: "quiet" }, `The 95% interval, from ${counted(checks, "row")} drawn at random. Without their labels, it gets ${percent(accuracy)} of them right.`),
    ];
  });
  const few = state.classes.filter(([, count]) => count < 3).map(([name]) => name);
  const lacking = state.labelled >= 6 * state.classes.length && few.length > 0
    && `${few.length > 1 ? `${few.length} classes have` : `“${few[0]}” has`} under three labels. Search can find more.`;
  const level = state.idle_labels > 0
    && `More labels have stopped helping: the last ${state.idle_labels} changed next to nothing. This is a good time to finish.`;
  notice("advice", lacking || level);
}

function drawClasses() {
  const most = Math.max(1, ...state.classes.map(([, count]) => count));
  byId("edit").hidden = !state.classes.length;
  draw("classes", state.classes, () => state.classes.length
    ? state.classes.map(([name, count]) =>
      el("button", { class: "count", title: "Show its rows", onclick: () => pick("labelled", name) },
        el("span", {}, name), quiet(count.toLocaleString("en")),
        svg("svg", { "aria-hidden": "true" }, svg("rect", { width: `${(100 * count) / most}%`, height: 4 }))))
    : el("p", { class: "quiet" }, "None yet. Name them as you label, or add them here."));
}

function pick(which, query = "") {
  list = { which, query };
  if (which !== "search") byId("search").value = "";
  drawAll();
  return loadList();
}

async function loadList() {
  const asked = list, { which, query } = list, asking = (loadList.last = Symbol());
  if (!which) return;
  const open = (each) => openRow(each.key, which);
  const path = which === "groups" ? "/api/groups" : `/api/rows?${new URLSearchParams(asked)}`;
  const found = await api(path).catch(() => null); // the next poll says why
  if (!found || asking !== loadList.last) return;
  const [about, none] = {
    groups: ["Typical rows of each group of similar ones, to show which classes you need. Choose a row to label it.", "There are no groups until the model has read some rows."],
    labelled: [query ? `The rows of “${query}”, newest first.` : "Newest first. Choose a row to change its label.", "Rows that you label appear here."],
    doubtful: ["The other labels cast doubt on these. Keep or change each one.", "No label looks doubtful."],
    skipped: ["These are not offered again. Choose one to label it.", "Rows that you skip appear here."],
    search: ["Choose a row to label it.", "No row has all of these words."],
  }[which];
  const group = ({ share, rows }) =>
    el("div", { class: "group" }, el("h3", { class: "quiet" }, `${percent(share)} of the rows`), rowList(rows, open));
  draw("list", [asked, found], () => (found.rows ?? found).length
    ? [el("p", { class: "quiet" }, about, found.more && ` These are the first ${found.rows.length}.`),
      found.rows ? rowList(found.rows, open) : el("div", { class: "groups" }, found.map(group))]
    : empty(null, none));
}

// Renaming

function openRenaming() {
  if (!state.classes.length) return;
  const options = () => names().map((name) => el("option", { value: name }, name));
  byId("old-name").replaceChildren(...options());
  byId("class-names").replaceChildren(...options());
  if (names().includes(list.query)) byId("old-name").value = list.query;
  byId("new-name").value = "";
  drawRenaming();
  byId("renaming").showModal();
}

function drawRenaming() {
  const name = byId("old-name").value, count = new Map(state.classes).get(name) ?? 0;
  const other = names().find((each) => each !== name && plain(each) === plain(byId("new-name").value));
  byId("rename").textContent = other ? "Merge" : "Rename";
  byId("remove").hidden = count > 0;
  byId("rename-note").className = "quiet";
  byId("rename-note").textContent = other ? `This moves ${counted(count, "label")} into “${other}”.` : `It has ${counted(count, "label")}.`;
}

function editClass(path, said) {
  const name = byId("old-name").value, to = byId("new-name").value.trim();
  act(async () => {
    if (list.which === "labelled") list = { which: "labelled", query: "" };
    await change(path, { name, to }, said(name, to));
    byId("renaming").close();
    await classesChanged();
  }, (error) => Object.assign(byId("rename-note"), { className: "bad", textContent: error.message }));
}

// Keys

function onKey(event) {
  if (!state || event.isComposing || document.querySelector("dialog[open]")) return;
  const { key, target } = event, command = (event.ctrlKey || event.metaKey) && !event.altKey;
  const anywhere = { F2: openRenaming, Escape: () => (find(""), toDesk()), Enter: command && finish };
  let keys;
  if (target === byId("finder")) {
    const take = () => matches.length && give(matches[matchAt].name, matches[matchAt].isNew);
    keys = { ArrowDown: () => highlight(matchAt + 1), ArrowUp: () => highlight(matchAt - 1), Enter: take };
  } else if (target === byId("search")) {
    const toList = async () => (await search(), byId("list").querySelector(".item")?.focus());
    keys = { ArrowDown: toList, Enter: toList };
  } else if (target.matches("input")) {
    keys = {};
  } else if (command) {
    keys = { z: undo };
  } else if (event.altKey && key.length > 1) {
    return; // the browser's back and forward
  } else {
    if (/^\p{L}$/u.test(key) && row) return byId("finder").focus(); // which then takes the letter
    const items = [...byId("list").querySelectorAll(".item")], at = items.indexOf(target);
    keys = {
      ...Object.fromEntries(choices.map((name, place) => [place + 1, () => give(name)])),
      Enter: !target.matches("button") && guess() && (() => give(guess())),
      ArrowRight: () => give(null),
      ArrowLeft: undo,
      ArrowDown: at >= 0 && (() => items[at + 1]?.focus()),
      ArrowUp: at >= 0 && (() => (items[at - 1] ?? byId("search")).focus()),
      "+": () => byId("finder").focus(),
      "/": () => byId("search").select(),
      "!": secondLook,
      "?": () => byId("keys").showModal(),
    };
  }
  const action = anywhere[key] || keys[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key === "ArrowDown" || key === "ArrowUp") action();
}

function search() {
  const query = byId("search").value.trim();
  return query ? pick("search", query) : list.which === "search" && pick("labelled");
}

// Keeping up with the model, and with other tabs

async function poll() {
  const asked = requests;
  try {
    if (!busy && !document.hidden) {
      const reply = await api(`/api/status${row ? `?key=${row.key}` : ""}`);
      if (asked === requests && !busy) await polled(reply);
    }
  } catch (error) {
    lost = true;
    if (byId("trouble").hidden) notice("trouble", `${error.message} Every label that was shown as saved is safe.`);
  }
  setTimeout(poll, !lost && state && (state.fitting || !state.ready) ? 250 : 1000);
}

async function polled(reply) {
  const before = state, same = (of) => before && JSON.stringify(of(before)) === JSON.stringify(of(reply.status));
  state = reply.status;
  if (lost) notice("trouble", null);
  lost = false;
  const guessed = row && !row.guesses.length && reply.guesses.length > 0;
  if (guessed) row.guesses = reply.guesses;
  if (!same((each) => each.classes.map(([name]) => name))) choose();
  else if (guessed && !choices.includes(reply.guesses[0][0]) && state.classes.length > KEYED) choose();
  drawAll();
  if (!same((each) => [each.labelled, each.skipped, each.doubtful, each.classes])) loadList();
  if (!row && state.ready && state.labelled + state.skipped + state.unusable < state.rows) await act(next);
}

const submitted = (action) => (event) => (event.preventDefault(), action());
document.addEventListener("keydown", onKey);
byId("finder").oninput = (event) => find(event.target.value);
byId("finder").onblur = () => (byId("matches").hidden = true);
byId("finder").onfocus = () => highlight(matchAt);
byId("search").oninput = search;
byId("skip").onclick = () => give(null);
byId("undo").onclick = undo;
byId("finish").onclick = finish;
byId("edit").onclick = openRenaming;
byId("show-keys").onclick = () => byId("keys").showModal();
byId("rename-form").oninput = drawRenaming;
byId("rename-form").onsubmit = submitted(() => {
  const verb = byId("rename").textContent === "Merge" ? ["Merged", "into"] : ["Renamed", "to"];
  editClass("/api/rename", (name, to) => `${verb[0]} “${name}” ${verb[1]} “${to}”.`);
});
byId("remove").onclick = () => editClass("/api/remove", (name) => `Removed “${name}”.`);
byId("adding").onsubmit = submitted(() => act(async () => {
  const name = byId("added").value.trim();
  await change("/api/add", { name }, `Added “${name}”.`);
  byId("added").value = "";
  choose();
}));
for (const tab of byId("tabs").children) tab.onclick = () => pick(tab.dataset.list);
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.onclose = toDesk;
}
poll();
