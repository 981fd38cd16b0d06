// A fleet's page. It asks for /status again and again, and changes only what differs.
"use strict";

const POLL_MS = 2000;
const FIRST = { devices: 50, models: 4, runs: 4 }; // shown until more are asked for
const FLEET = document.querySelector("header").dataset.fleet; // quoted for a shell
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const shown = { ...FIRST };
let fleet = null;
let chosen = null; // an alert whose devices alone are listed
let plotted = null;

const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const ago = (then) => `${lasting(fleet.at - then)} ago`;
const when = (then) => el("span", { title: MOMENT.format(1000 * then) }, ago(then));
const quiet = (...children) => el("p", { class: "quiet" }, ...children);
const command = (text) => el("pre", {}, text);
const tag = (text, tone) => el("span", { class: `tag ${tone}` }, text);
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const withCode = (text) => text.split(/`((?:fewfed |--)[^`]*)`/).map((part, at) => (at % 2 ? el("code", {}, part) : part));
const named = (names, most = 5) => names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");

function lasting(seconds) {
  const [size, unit] = [[DAY_S, "days"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.round(seconds / size))} ${unit}`;
}

// Nodes that have not changed stay, so that a selection, the focus or an open <details> outlives an update.
function patch(parent, children) {
  const fresh = children.flat().filter(Boolean).map((each) => (each instanceof Node ? each : new Text(each)));
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
  fresh.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) return parent.append(node);
    if (old.nodeName === "DETAILS" && node.nodeName === "DETAILS") node.open = old.open;
    if (!old.cloneNode().isEqualNode(node.cloneNode())) return old.replaceWith(node);
    old.onclick = node.onclick;
    if (!old.isEqualNode(node) || old.querySelector?.("button")) patch(old, [...node.childNodes]);
  });
}

function limited(kind, items, view) {
  const left = items.length - shown[kind];
  const onclick = () => {
    shown[kind] += 10 * FIRST[kind];
    render();
  };
  const more = left > 0 && el("button", { class: "more", onclick }, `Show more (${number(left)} left)`);
  return [view(items.slice(0, shown[kind])), more].flat();
}

function table(columns, items, notesOf = () => null) {
  const used = columns.filter((column) => column.always || items.some((item) => column.cell(item) !== null));
  const cell = (column, item) => {
    const content = column.cell(item);
    const label = !column.bare && column.name;
    return el("td", { class: content === null ? "unknown" : column.class, "data-label": label }, content ?? "–");
  };
  const body = (item, notes) =>
    el(
      "tbody",
      {},
      el("tr", { class: notes && "noted" }, used.map((column) => cell(column, item))),
      notes && el("tr", {}, el("td", { class: "notes", colspan: used.length }, notes)),
    );
  const head = el("thead", {}, el("tr", {}, used.map((column) => el("th", {}, column.name))));
  return el("div", { class: "scroll" }, el("table", {}, head, items.map((item) => body(item, notesOf(item)))));
}

function alertView(alert) {
  const onclick = () => {
    chosen = alert;
    byId("search").value = "";
    render();
    byId("search").scrollIntoView();
  };
  const list = alert.devices.length > 6 && [" ", el("button", { onclick }, "List them")];
  const advice = el("span", { class: "advice" }, withCode(alert.advice));
  const tone = ["drift", "never_joined", "resting", "certificate"].includes(alert.kind) ? "warn" : "bad";
  return el("p", { class: `notice ${tone}` }, el("b", {}, withCode(alert.what)), " ", advice, list);
}

function tiles() {
  const tile = (name, value, detail, tone) =>
    el("div", { class: "card" }, el("span", { class: "quiet" }, name), el("b", { class: tone }, value), el("span", { class: "quiet" }, detail));
  const enrolled = fleet.devices.filter((each) => each.state !== "revoked");
  const online = enrolled.filter((each) => each.state === "online").length;
  const model = fleet.publications.at(-1);
  const used = fleet.periods.filter((each) => each.source !== "labelled");
  const latest = used.findLast((each) => each.source === "classified" && each.day === used.at(-1).day) ?? used.at(-1);
  const drifting = fleet.alerts.some((each) => each.kind === "drift");
  const watched = latest && latest.model === model?.id && fleet.at / DAY_S - latest.day < 5;
  return [
    fleet.up
      ? tile("Online", enrolled.length ? `${number(online)} of ${number(enrolled.length)}` : "No devices", fleet.alerts.length ? counted(fleet.alerts.length, "alert") : "No alerts")
      : tile("Online", "Unknown", "The fleet is down"),
    model ? tile("Model", model.run, `Published ${ago(model.at)}`) : tile("Model", "None yet", "A run publishes one"),
    latest
      ? tile("Use", counted(latest.count, "row"), `${latest.source === "fed" ? "Fed" : "Classified"}, to ${dayText(latest.day)}`)
      : tile("Use", "None yet", "Figures come daily"),
    drifting
      ? tile("Drift", "Found", "The data has moved", "warn")
      : watched
        ? tile("Drift", "None found", `As of ${dayText(latest.day)}`, "good")
        : tile("Drift", "Not known", "It needs recent figures"),
  ];
}

function progressView({ run, began_at, round, awaited, awaited_since, rounds }) {
  const waiting = awaited.length
    ? ["Waiting for ", el("b", {}, named(awaited, 8)), awaited_since ? `, for ${lasting(fleet.at - awaited_since)}.` : "."]
    : ["The server is at work."];
  const excluded = ({ excluded }) => {
    const reasons = new Map();
    for (const [name, reason] of Object.entries(excluded)) reasons.set(reason, [...(reasons.get(reason) ?? []), name]);
    const lines = [...reasons].slice(0, 3).map(([reason, names]) => el("div", { class: "warn" }, `${named(names)} did not count: ${reason}`));
    return lines.length ? lines : null;
  };
  const columns = [
    { name: "Round", cell: (each) => `${each.round}` },
    { name: "Stage", bare: true, cell: (each) => `${each.stage} ${each.stage_round}/${each.most_rounds}` },
    { name: "Devices", cell: (each) => number(each.contributed) },
    { name: "Loss", cell: (each) => each.loss?.toFixed(3) ?? null },
    { name: "Took", cell: (each) => lasting(each.wall_s) },
    { name: "Slowest", class: "model", cell: (each) => each.slowest },
  ];
  const title = el("h2", {}, `Running ${run}: ${round ? `round ${round}` : "scoring and publishing its model"}`);
  return [
    el("div", { class: "heading" }, title, el("span", { class: "quiet" }, "Began ", when(began_at))),
    el("p", { id: "awaited" }, waiting),
    rounds.length > 0 && table(columns, rounds.slice(-5).reverse(), excluded),
  ];
}

function stateOf(device) {
  if (device.state === "revoked") return ["revoked", "plain"];
  if (!device.seen_at) return ["never joined", "warn"];
  if (!fleet.up) return ["unknown", "plain"];
  if (device.state === "offline") return ["offline", "bad"];
  return device.silent ? ["not answering", "bad"] : ["online", "good"];
}

function notesOf(device) {
  const notes = [...device.faults, device.resting && `sits out, since ${device.resting}`];
  return device.state === "revoked" ? [] : notes.filter(Boolean);
}

function devicesView() {
  byId("search").hidden = !fleet.devices.length;
  if (!fleet.devices.length) {
    return [
      el("p", {}, "This fleet has no devices yet. Enrol each one, then install its kit on the board."),
      command(`fewfed fleet add ${FLEET} kitchen --board pi4 --data /srv/notes.csv --out kitchen.tar.gz`),
    ];
  }
  const runs = new Map(fleet.publications.map((each) => [each.id, each.run]));
  const inForce = fleet.publications.at(-1)?.id;
  const serves = (device) => runs.get(device.served) ?? device.served;
  const troubled = new Set(fleet.alerts.flatMap((each) => each.devices));
  const same = fleet.alerts.find((each) => each.kind === chosen?.kind && each.devices.some((name) => chosen.devices.includes(name)));
  const only = same && new Set(same.devices);
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (device) => {
    const pod = device.pod && `pod-${device.pod}`;
    const said = [device.name, stateOf(device)[0], device.board, device.version, serves(device), pod, device.throttling, notesOf(device)];
    const text = said.join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const rank = (device) => (troubled.has(device.name) ? 0 : device.state === "revoked" ? 2 : 1);
  const order = new Intl.Collator("en", { numeric: true });
  const found = fleet.devices
    .filter((each) => (!only || only.has(each.name)) && (!words.length || matches(each)))
    .sort((a, b) => rank(a) - rank(b) || order.compare(a.name, b.name));
  const state = (device) => el("span", { class: `state ${stateOf(device)[1]}` }, stateOf(device)[0]);
  const marked = (text, tone) => el("span", { class: tone && "warn" }, text);
  const throttling = ({ throttling }) => throttling && marked(throttling.join(", ") || "none", throttling.length);
  const columns = [
    { name: "Device", class: "name", bare: true, cell: (each) => el("span", { title: each.name }, each.name) },
    { name: "State", class: "presence", bare: true, cell: state },
    { name: "Last seen", always: true, cell: (each) => (each.state === "online" ? "now" : each.seen_at && when(each.seen_at)) },
    { name: "Reported", always: true, cell: (each) => each.reported_at && when(each.reported_at) },
    { name: "Version", always: true, cell: (each) => each.version },
    { name: "Board", cell: (each) => each.board },
    { name: "Temperature", always: true, cell: (each) => (each.celsius === null ? null : `${each.celsius.toFixed(0)} °C`) },
    { name: "Throttling", always: true, class: "text", cell: throttling },
    { name: "Serves", always: true, class: "model", cell: (each) => each.served && marked(serves(each), each.served !== inForce) },
    { name: "Pod", always: true, cell: (each) => each.pod && `${each.pod}` },
    { name: "Labelled", cell: (each) => (each.gold === null ? null : `${number(each.gold)} of ${number(each.gold + each.pool)}`) },
    { name: "Privacy budget", always: true, cell: budgetOf },
  ];
  const notes = (device) => {
    const lines = notesOf(device).map((text) => el("div", { class: "bad" }, withCode(text)));
    return lines.length ? lines : null;
  };
  const onclick = () => {
    chosen = null;
    render();
  };
  const narrowed = (only || words.length > 0) && quiet(`${number(found.length)} of ${counted(fleet.devices.length, "device")} match. `, only && el("button", { onclick }, "Show all"));
  return [narrowed, found.length > 0 && limited("devices", found, (some) => table(columns, some, notes))].flat();
}

function budgetOf({ epsilon, epsilon_left, epsilon_spent }) {
  if (epsilon) return `ε ${number(epsilon_left)} of ${number(epsilon)} left`;
  return epsilon_spent ? `none set; ε ${number(epsilon_spent)} spent` : null;
}

function useView() {
  const spots = fleet.blind_spots.map((text) => el("p", { class: "warn" }, withCode(text)));
  if (!fleet.publications.length) return [quiet("Once a model is published, its use and any drift in the data are plotted here.")];
  if (!fleet.periods.length) {
    return [quiet("Nothing has come yet. Once a day, devices send masked sums of what they have classified and been fed."), spots];
  }
  const masked = fleet.periods.every((each) => each.masked) ? "masked totals" : "totals, some of them unmasked by their owners' consent";
  const key = quiet(`By day, from ${masked}. A dashed line is a publication, and a shaded day had a drift alert.`);
  return [key, spots, el("div", { class: "plots" }, plotsOf(fleet.periods, fleet.publications))];
}

function scoreOf({ accuracy, estimated_accuracy, skill }) {
  return facts(
    accuracy !== null && `${percent(accuracy)} on test rows`,
    estimated_accuracy !== null && `${percent(estimated_accuracy)} by cross-validation`,
    Number.isFinite(skill) && `kappa ${skill.toFixed(2)} on the fleet's labels`,
  );
}

function itemView(name, label, time, ...body) {
  return el("div", { class: "item" }, el("div", { class: "heading" }, el("span", {}, el("b", {}, name), label), el("span", { class: "quiet" }, time)), ...body);
}

function modelsView() {
  if (!fleet.publications.length) {
    if (fleet.progress) return [quiet("No model is published yet. The run in progress will publish the first.")];
    return [
      el("p", {}, "No model is published yet. ", fleet.devices.length ? "With" : "Once devices have joined, and with", " a few dozen labelled rows, train the first:"),
      command(`fewfed init labels.csv --out recipe.toml --fleet ${FLEET}`),
      command(`fewfed run recipe.toml --fleet ${FLEET} --out runs/first`),
    ];
  }
  const models = fleet.publications.toReversed().filter((each, at, all) => all.findIndex((other) => other.id === each.id) === at);
  const view = (model, at) =>
    itemView(
      model.run,
      !model.command && tag("in force", "good"),
      when(model.at),
      quiet(facts(model.id, scoreOf(model) || "not scored", model.masked ? "masked" : "unmasked", `served by ${counted(model.serving, "device")}`)),
      el("p", {}, model.reason ? `Published since ${model.reason}.` : "An earlier version of fewfed published it, and kept no reason."),
      model.command && el("details", { open: at === 1 }, el("summary", { class: "quiet" }, "Roll back to it"), command(model.command)),
    );
  return [limited("models", models, (some) => some.map(view)), models.length === 1 && quiet("There is no earlier model to roll back to.")].flat();
}

function runsView() {
  if (!fleet.runs.length) return [quiet("Each run on this fleet will be listed here, with its report.")];
  const view = (run) => {
    const finished = run.state === "finished";
    const label = finished ? (run.published ? "published" : "not published") : run.state;
    const tone = { published: "good", running: "good", failed: "bad" }[label] ?? "warn";
    const address = `/report?${new URLSearchParams({ run: run.id, token: TOKEN })}`;
    const report = run.path ? el("a", { href: address, target: "_blank" }, "Report") : "its folder is gone";
    const took = run.ended_at && lasting(run.ended_at - run.began_at);
    const size = finished && `${counted(run.rounds, "round")} on ${counted(run.devices_contributed, "device")}`;
    return itemView(
      run.name,
      tag(label, tone),
      when(run.began_at),
      quiet(facts(run.method, size, took, scoreOf(run), run.epsilon && `ε ${number(run.epsilon)}`), " · ", report),
      run.reason && !run.published && el("p", { class: "reason" }, withCode(finished ? `Not published, since ${run.reason}.` : run.reason)),
      run.state === "interrupted" && run.path && el("p", {}, withCode("To go on, run the same command with `--resume`.")),
      run.command && el("details", {}, el("summary", { class: "quiet" }, "Publish it anyway"), command(run.command)),
    );
  };
  return limited("runs", fleet.runs.toReversed(), (some) => some.map(view));
}

function render() {
  const name = document.querySelector("h1").textContent;
  document.title = `${fleet.alerts.length ? `(${fleet.alerts.length}) ` : ""}${name} · fewfed`;
  document.querySelector("main").hidden = false;
  byId("progress").hidden = !fleet.progress;
  patch(byId("about"), [facts(`Devices dial ${fleet.address}`, `fewfed ${fleet.version}`, `certificate until ${fleet.certificate_expires}`)]);
  patch(byId("alerts"), fleet.alerts.map(alertView));
  patch(byId("tiles"), tiles());
  patch(byId("progress"), fleet.progress ? progressView(fleet.progress) : []);
  patch(byId("devices"), devicesView());
  patch(byId("models"), modelsView());
  patch(byId("runs"), runsView());
  const plotting = JSON.stringify([fleet.periods, fleet.blind_spots, fleet.publications.length]);
  if (plotting !== plotted) patch(byId("use"), useView());
  plotted = plotting;
}

async function refresh() {
  let failure = null;
  try {
    fleet = await api("/status");
  } catch (error) {
    failure = error.message + (fleet ? ` What is below dates from ${MOMENT.format(1000 * fleet.at)}.` : "");
  }
  patch(byId("lost"), failure ? withCode(failure) : []);
  byId("lost").hidden = !failure;
  document.querySelector("main").classList.toggle("stale", Boolean(failure));
  if (!failure) render();
}

// A hidden tab asks too, since its title counts the alerts. The browser slows its timers.
async function poll() {
  await refresh().finally(() => setTimeout(poll, POLL_MS));
}

byId("search").oninput = () => {
  shown.devices = FIRST.devices;
  render();
};
poll();
