// Keeping the page current, and saying so when it is not.

const REFRESH_MS = 2000;
// The last answer, with when it came; and the error that has come since, if any.
let answer = null, failure = null;
let timer = null, round = 0;

function headline({ devices, verdict }, trouble) {
  const capacity = devices.filter((device) => device.in_capacity);
  const out = capacity.filter((device) => !device.allocatable).length;
  const grave = trouble.filter((item) => item.tone !== "plain"), tone = grave[0]?.tone;
  // A fine node may still hold devices back, as under a mask.
  const outTone = verdict === "fine" ? "held" : toneOf(verdict);
  if (out) return { text: `${out} of ${counted(capacity.length, "device")} cannot take work`, tone: outTone };
  if (grave.length) return { text: `${counted(grave.length, "thing needs", "things need")} attention`, tone };
  return { text: "All is well", tone: "good" };
}

function drawNode({ node, events }) {
  clock.gaps = events.filter((event) => event.kind === "daemon");
  const cards = cardsOf(node.devices), trouble = troubleOf(node, cards, events);
  const { text, tone } = headline(node, trouble), name = node.resources.node;
  document.title = listed(failure ? "Not live" : tone !== "good" && text, name, "nodetally");
  render(byId("name"), name);
  render(byId("verdict"), h("span.state", { tone }, failure ? `Last known: ${text.toLowerCase()}` : text));
  drawTrouble(node, trouble);
  drawMap(node);
  drawDevices(node, cards);
  drawSources(node);
  drawHistory(node, cards, events);
}

function failureText({ status, wantsToken }) {
  const old = answer ? ` What you see is from ${utc(answer.time)}, and may no longer be true.` : "";
  if (wantsToken) return old.trim();
  if (status === 503) return `The daemon is starting.${old}`;
  if (status) return `The request for the node's state failed with status ${status}.${old}`;
  return `The connection to the daemon is lost.${old}`;
}

function draw() {
  const text = failure && failureText(failure), hadForm = !byId("login").hidden;
  render(byId("connection"), text && h("p", text));
  render(byId("link"), failure ? "Not live" : `Live · ${utc(answer.time)}`);
  render(byId("refusal"), access.refusal);
  document.body.classList.toggle("lost", Boolean(failure));
  byId("main").hidden = !answer;
  byId("login").hidden = !failure?.wantsToken;
  if (failure?.wantsToken && !hadForm) byId("token").focus();
  if (answer) drawNode(answer);
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  const { error, ...fresh } = await askForNode(!failure && answer).catch((error) => ({ error }));
  // A new token has started another round meanwhile.
  if (mine !== round) return;
  if (error) {
    failure = { status: error.status, wantsToken: noteRefused(error.status) };
  } else {
    noteAccepted();
    if (failure) noteLoads([]);
    noteLoads(fresh.node.devices);
    [answer, failure] = [{ ...fresh, time: clock.now() }, null];
  }
  timer = setTimeout(refresh, REFRESH_MS);
  draw();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  offerToken(byId("token").value.trim());
  byId("token").value = "";
  byId("token").focus();
  draw();
  refresh();
});
for (const id of ["subject", "search"]) byId(id).addEventListener("input", draw);
// A tab in the background is given few turns, so what it shows may be a minute old.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
