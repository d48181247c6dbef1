// A row for each card, which opens to all that is known of it.

const LOAD_POINTS = 60, PROCESSES_IN_ROW = 2;
// The daemon lists no more for one device.
const MOST_PROCESSES = 256;
let loads = new Map();

// A gap in the readings starts a line afresh, so that it never bridges what is not known.
function noteLoads(devices) {
  const read = devices.filter((device) => device.readings.utilization_ratio != null);
  loads = new Map(read.map(({ id, readings }) =>
    [id, [...(loads.get(id) ?? []), readings.utilization_ratio].slice(-LOAD_POINTS)]));
}

function loadGauge({ id, readings: { utilization_ratio: load } }) {
  if (load == null) return null;
  const past = loads.get(id) ?? [load], values = past.length > 1 ? past : [load, load];
  const points = values.map((value, n) => `${(100 * n) / (values.length - 1)},${100 - 100 * value}`);
  return h("span.gauge.load", h("span", h("span.soft", "Load "), `${Math.round(100 * load)}%`),
    h("svg", { viewBox: "0 -8 100 116", preserveAspectRatio: "none", "aria-hidden": "true" },
      h("polyline", { points: points.join(" ") })));
}

function memoryGauge({ readings: { memory_used_bytes: used, memory_total_bytes: total } }) {
  if (used == null || !total) return null;
  return h("span.gauge.memory", h("span", gib(used), h("span.soft", ` of ${gib(total)} GiB`)),
    h("span.track", { "--share": used / total }));
}

const megahertz = (hertz) => Math.round(hertz / 1e6);

function clockOf({ readings: { clock_hertz: now, clock_max_hertz: top } }) {
  return now != null && `${megahertz(now)}${top ? ` of ${megahertz(top)}` : ""} MHz`;
}

// That an idle card has a low clock is no news.
function throttle(card) {
  const reasons = (card.throttle_reasons ?? []).filter((reason) => reason !== "idle");
  const text = listed(clockOf(card), reasons.map(spaced).join(", "));
  return reasons.length > 0 && h("span.throttle.soft", `Throttled: ${text}`);
}

function sensors({ readings: { temperature_celsius: heat, power_watts: power } }) {
  const text = listed(heat != null && `${Math.round(heat)} °C`, power != null && `${Math.round(power)} W`);
  return text && h("span.sensors", text);
}

// In a word or two. "Idle" is an invitation, so it is said only of what is on offer.
function use(device) {
  const users = distinct((device.processes ?? []).map((process) => process.user ?? "in use"));
  if (!users.length) users.push(...distinct((device.pods ?? []).map((pod) => `${pod.namespace}/${pod.name}`)));
  if (users.length) return users.length > 1 ? `${users[0]} +${users.length - 1}` : users[0];
  if (device.occupancy === "idle") return device.allocatable ? "idle" : "no process";
  return { in_use: "in use", leftover: "leftover memory" }[device.occupancy] ?? "";
}

function occupants(card) {
  if (card.parts.length) {
    const isKnown = card.parts.some((part) => part.occupancy);
    const idle = isKnown && `${card.parts.filter(isIdle).length} idle`;
    return h("span.who.soft.spare", listed(counted(card.parts.length, "partition"), idle));
  }
  const processes = card.processes ?? [], more = processes.length - PROCESSES_IN_ROW;
  if (!processes.length) return use(card) && h("span.who", h(isIdle(card) ? "span.idle" : "span.soft", use(card)));
  return h("span.who",
    processes.slice(0, PROCESSES_IN_ROW).map((p) => h("span", { key: p.pid },
      listed(p.user, jobOf(p)), " ",
      h("span.soft", listed(`pid ${p.pid}`, p.memory_bytes != null && size(p.memory_bytes))))),
    more > 0 && h("span.more", `and ${counted(more, "more process", "more processes")}`));
}

function slice(part) {
  const { word, tone } = standing(part), isWell = tone === "good";
  const look = isWell ? (isIdle(part) ? "idle" : "busy") : tone;
  const text = isWell ? use(part) || "on offer" : listed(word, isIdle(part) && "idle");
  const profile = part.partition.profile?.replace(/^MIG-/, "");
  return h("span.slice", { key: part.id, tone: look, title: part.id },
    h("span.soft", h(profile ? "span.spare" : "span", `${partName(part)} `), profile),
    h("b", text));
}

function table(caption, headings, rows) {
  // It may scroll sideways on a phone, and so must be within the keyboard's reach.
  return rows.length > 0 && h("div.table", { tabindex: 0, role: "group", "aria-label": caption }, h("table",
    h("thead", h("tr", headings.map((heading) => heading && h("th", { scope: "col" }, heading)))),
    h("tbody", rows.map(([key, ...cells]) =>
      h("tr", { key }, cells.map((cell, place) => headings[place] && h("td", cell || "–")))))));
}

function processTable(card) {
  const rows = units(card).flatMap((unit) => (unit.processes ?? []).map((p) => [
    `${unit.id} ${p.pid}`, unit.partition && partName(unit), p.user, String(p.pid), jobOf(p),
    p.memory_bytes != null && size(p.memory_bytes), p.command,
  ]));
  const isCut = units(card).some((unit) => unit.processes?.length >= MOST_PROCESSES);
  const isUnlisted = units(card).some((unit) => unit.occupancy === "in_use" && !unit.processes);
  return [
    table("Processes", [card.parts.length > 0 && "Partition", "User", "PID", "Job", "Memory", "Command"], rows),
    isCut && h("p.soft", `Only the ${MOST_PROCESSES} largest processes of a device are listed. There may be more.`),
    isUnlisted && h("p.soft", withCode("It is in use. Processes are listed with `processes = true`.")),
  ];
}

function partitionTable({ parts }) {
  return table("Partitions", ["Partition", "State", "Use", "Memory", "UUID"], parts.map((part) => {
    const { memory_used_bytes: used, memory_total_bytes: total } = part.readings, { word, tone } = standing(part);
    const memory = used != null && total && `${gib(used)} of ${gib(total)} GiB`;
    return [part.id, part.id, badge(word, tone), use(part), memory, part.uuid];
  }));
}

function identity(card) {
  const facts = {
    Product: listed(card.product, card.vendor), Serial: card.serial, "Part number": card.part_number,
    Slot: card.slot, Firmware: card.firmware_version, Driver: card.driver_version, Index: card.index,
    "NUMA node": card.numa_node, Clock: clockOf(card),
    "Slowed by": card.throttle_reasons?.map(spaced).join(", "), UUID: card.uuid,
  };
  return h("dl", Object.entries(facts).filter(([, value]) => value || value === 0)
    .map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", String(value)))));
}

// Dragging across an id to select it ends in a click, which is no wish to open the row.
function keepShutWhileSelecting(event) {
  const selection = getSelection();
  if (event.detail && !selection.isCollapsed && event.currentTarget.contains(selection.anchorNode)) {
    event.preventDefault();
  }
}

function cardRow(card) {
  const { word, tone } = standing(card), reasons = reasonsOf(card);
  const readings = [loadGauge(card), memoryGauge(card), sensors(card)];
  const why = !readings.some(Boolean) && reasons[0];
  return h("details.card", { key: card.id, tone },
    h("summary", { onclick: keepShutWhileSelecting },
      h("span.name", h("b", card.id), " ", h("span.soft", card.type ?? card.vendor)),
      h("span.standing", badge(word, tone),
        card.recent_faults > 0 && h("span.faults", `${counted(card.recent_faults, "fault")} in 30 days`)),
      readings,
      why ? h("span.why.soft", withPlainTimes(why.message)) : occupants(card),
      throttle(card),
      card.parts.length > 0 && h("span.slices", card.parts.map(slice))),
    h("div.inside",
      identity(card), reasonList(reasons), partitionTable(card), processTable(card),
      h("p.remedy", historyButton(card), h("span.soft", " · For a vendor's ticket: "),
        copyable(`nodetally show ${shellWord(card.id)}`))));
}

function drawDevices(node, cards) {
  const none = node.probes.some(isSilent) ? "No device is known yet." : "This node has no accelerators.";
  render(byId("devices"), cards.map(cardRow), !cards.length && h("p.empty", none));
}
