// Every event that the daemon keeps, newest first, for the node or for one device.

// What was done to the whole node is part of each device's story.
const NODE_ACTS = ["rebooted", "paused", "resumed", "cleared", "cordoned", "uncordoned", "open"];
let drawnHistory = [];

const isOfDevice = (event) => ["device", "signal", "slowdown", "repair"].includes(event.kind);

// An id is a slot, and stands for every card that was in it. A card's past follows it elsewhere.
const isAbout = (event, { id, uuid }) =>
  isOfDevice(event) &&
  (event.subject === id || event.subject.startsWith(`${id}-`) || (Boolean(uuid) && event.uuid === uuid));

const bearsOn = (event, card) =>
  isAbout(event, card) ||
  event.kind === "daemon" ||
  (event.kind === "node" && NODE_ACTS.includes(event.state)) ||
  (event.state === "driver_changed" && event.subject === card.probe);

// The cards of today, and those that only the history knows.
function subjectsOf(cards, events, nodeName) {
  const subjects = new Map(cards.map(({ id, uuid, probe, type, serial }) =>
    [id, { id, uuid, probe, label: listed(id, type, serial) }]));
  for (const { subject, serial } of events.filter(isOfDevice)) {
    const id = subject.replace(/(?<card>\.\d)-[a-z]+[\d.]+$/, "$<card>");
    if (!subjects.has(id) && subject !== nodeName) subjects.set(id, { id, label: listed(id, serial, "gone") });
  }
  return subjects;
}

const eventFacts = (event) => listed(
  event.workloads.length && `On it: ${event.workloads.map(workloadName).join(", ")}`,
  event.by && `by ${event.by}`,
  event.serial ? `serial ${event.serial}` : event.uuid,
);

function eventRow(event) {
  const { time, kind, subject, state, message } = event;
  // A signal is only an announcement. If it was a fault, the device's own event says so.
  const tone = kind === "signal" ? "plain" : toneOf(state);
  return h("li", { key: `${time} ${kind} ${subject} ${state}` },
    moment(time), h("b.subject", subject), badge(state, tone),
    h("div.story", message && h("p", withCode(message)), h("p.soft", eventFacts(event))));
}

function matches(event, words) {
  const { time, subject, state, message, codes, uuid } = event;
  const text = [withPlainTimes(time), subject, spaced(state), message, ...codes, uuid, eventFacts(event)];
  return words.every((word) => text.join(" ").toLowerCase().includes(word));
}

function drawHistory(node, cards, events) {
  const subjects = subjectsOf(cards, events, node.resources.node);
  render(byId("subject"), h("option", { value: "" }, "All devices and the node"),
    [...subjects.values()].map(({ id, label }) => h("option", { key: id, value: id }, label)));
  const card = subjects.get(byId("subject").value), search = byId("search").value;
  // There may be a thousand rows, and they seldom change.
  const inputs = [events, card?.id, card?.uuid, search];
  if (inputs.every((input, place) => input === drawnHistory[place])) return;
  drawnHistory = inputs;

  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = events.filter((event) => (!card || bearsOn(event, card)) && matches(event, words));
  const share = shown.length < events.length ? `${shown.length} of ` : "";
  render(byId("extent"), `${share}${counted(events.length, "event")}, newest first. All times are UTC.`);
  const none = h("li.empty", events.length ? "No event matches." : "Nothing has changed.");
  render(byId("events"), shown.reverse().map(eventRow), !shown.length && none);
}

function historyButton(card) {
  function onclick() {
    byId("search").value = "";
    byId("subject").value = card.id;
    byId("subject").dispatchEvent(new Event("input"));
    byId("subject").focus({ preventScroll: true });
    byId("history").scrollIntoView();
  }
  return h("button.link", { type: "button", "aria-label": `History of ${card.id}`, onclick }, "History");
}
