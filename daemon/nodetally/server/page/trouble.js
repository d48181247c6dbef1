// What needs attention, gravest first. A cause is told once, however many devices it reaches.

const GRAVITY = ["bad", "unsure", "warn", "held", "plain"];
// These are left to the device's own row, unless a policy has made one its gravest reason.
const NOTES = [
  "processes_hidden", "permission_limited", "bus_only", "asleep", "exclusive_process", "exclusive_in_use",
];

const isSilent = (probe) => !["ok", "no_hardware"].includes(probe.state);
const isProbes = (reason, probe) =>
  Boolean(probe) && isSilent(probe) && reason.remedy === probe.remedy;

function nodeTrouble({ health, reasons, warnings }) {
  const isWell = health === "healthy";
  const own = {
    key: "node", word: isWell ? "note" : health, tone: isWell ? "plain" : toneOf(health), reasons,
    title: isWell ? "This node" : `This node is ${health}`,
  };
  const daemons = warnings.map((message) =>
    ({ key: message, word: "warning", tone: "warn", title: "The daemon", reasons: [{ message }] }));
  return reasons.length ? [own, ...daemons] : daemons;
}

function cordonTrouble({ cordons }) {
  // One with no owner can only be lifted with all the others, so it comes last.
  const held = cordons.filter((cordon) => !cordon.device).sort((a, b) => !a.owner - !b.owner);
  const lifting = (owner) => `nodetally uncordon${owner ? ` ${shellWord(`--owner=${owner}`)}` : ""}`;
  const reasons = held.map(({ reason, owner, by, since, until }) => ({
    code: owner,
    since,
    message: [reason || "No reason was given", owner && `owner ${owner}`, by && `by ${by}`, until && `until ${until}`]
      .filter(Boolean).join(", "),
    remedy: `Run \`${lifting(owner)}\`.`,
    commands: [lifting(owner)],
  }));
  return held.length ? [{ key: "cordon", word: "cordoned", tone: "held", title: "This node is cordoned", reasons }] : [];
}

function probeTrouble({ probes, devices }, events) {
  const silent = probes.filter(isSilent), paused = silent.find((probe) => probe.state === "paused");
  // A pause is one act, for all vendors.
  return silent.filter((probe) => probe.state !== "paused" || probe === paused).map((probe) => {
    const told = devices.filter((device) => device.probe === probe.name)
      .flatMap((device) => device.reasons.filter((reason) => isProbes(reason, probe)));
    const item = { key: `probe ${probe.name}`, word: probe.state, tone: toneOf(probe.state) };
    const reason = { since: earliest(told.map((r) => r.since)), remedy: probe.remedy, commands: told[0]?.commands };
    if (probe !== paused) {
      const message = told[0]?.message ?? probe.message;
      return { ...item, title: `No fresh data from ${probe.name}`, reasons: [{ ...reason, message }] };
    }
    const act = events.findLast((event) => event.kind === "node" && event.state === "paused");
    const message = `No device is read or offered${act?.by ? `. Paused by ${act.by}` : ""}`;
    // The probe's message is "until" and a time.
    const title = withPlainTimes(`Polling is paused ${probe.message}`);
    return { ...item, title, reasons: [{ ...reason, message, since: act?.time ?? reason.since }] };
  });
}

// Those that neither the node, nor its probe, nor its card tells already.
function ownReasons(device, card, { probes, cordons }) {
  const probe = probes.find(({ name }) => name === device.probe);
  const isCordoned = cordons.some((cordon) => cordon.device && [device.id, device.parent].includes(cordon.device));
  const ofCard = device === card ? [] : card.reasons.map((reason) => reason.message);
  return reasonsOf(device).filter((reason) =>
    !isProbes(reason, probe) && !ofCard.includes(reason.message) && reason.code !== "node_unhealthy" &&
    (reason.code !== "cordoned" || isCordoned) &&
    (!NOTES.includes(reason.code) || reason === device.reasons[0]));
}

// A device that has failed lists no process, so who was hit comes from the history.
const workloadsHit = (card, reasons, events) => events
  .filter((event) => event.workloads.length && isAbout(event, card))
  .filter((event) => reasons.some(({ code, since }) => event.codes.includes(code) && event.time >= since))
  .flatMap((event) => event.workloads.map(workloadName));

function deviceTrouble(node, cards, events) {
  const alike = new Map();
  for (const card of cards) {
    for (const device of [card, ...card.parts]) {
      if (!isCounted(device) || (device.health === "healthy" && takesWork(device))) continue;
      const reasons = ownReasons(device, card, node);
      if (!reasons.length) continue;
      const cause = JSON.stringify([device.health, reasons.map((r) => [r.message, r.remedy])]);
      if (!alike.has(cause)) alike.set(cause, []);
      alike.get(cause).push({ device, card, reasons });
    }
  }
  return [...alike.values()].map((group) => {
    const [{ device, card, reasons }] = group, isOne = group.length === 1;
    const isHeld = device.health === "healthy";
    return {
      word: isHeld ? HOLDS[reasons[0].code] ?? "not on offer" : device.health,
      tone: isHeld ? "held" : toneOf(device.health),
      key: device.id,
      title: isOne ? device.id : `${group.length} devices`,
      about: isOne
        ? listed(device.type, device.slot && `slot ${device.slot}`, device.serial && `serial ${device.serial}`)
        : group.map((member) => member.device.id).join(", "),
      card: isOne && card,
      reasons: reasons.map((r, place) => ({ ...r, since: earliest(group.map((m) => m.reasons[place].since)) })),
      hit: distinct(group.flatMap((member) => workloadsHit(member.card, member.reasons, events))),
    };
  });
}

const troubleOf = (node, cards, events) =>
  [...nodeTrouble(node), ...probeTrouble(node, events), ...cordonTrouble(node), ...deviceTrouble(node, cards, events)]
    .sort((a, b) => GRAVITY.indexOf(a.tone) - GRAVITY.indexOf(b.tone));

// The cause may have come and gone while the daemon was down, so that time is told apart.
function sinceWhen(since) {
  if (!since) return null;
  const unseen = clock.gaps.filter((gap) => gap.time >= since).reduce((sum, gap) => sum + 1000 * gap.seconds, 0);
  return h("span.since", "since ", moment(since), ", ", h("b", `${age(since)} ago`),
    unseen > 0 && `; the daemon was down for ${lengthOf(unseen)} of that`);
}

const withdraws = (reason) => ["unhealthy", "missing"].includes(reason.effect);

// Reasons that share a remedy give it once, after the last of them.
const reasonList = (reasons, told) => reasons.map((reason, place) =>
  h("div.reason", { key: `${reason.code} ${reason.subject}` },
    reason.message && h("p",
      withdraws(reason) && !reasons.every(withdraws) && [h("span.state", { tone: "bad" }, "withdraws it"), " "],
      h("span.message", sentence(withPlainTimes(reason.message))), " ",
      reason.since?.slice(0, 16) !== told?.slice(0, 16) && sinceWhen(reason.since)),
    reason.remedy !== reasons[place + 1]?.remedy && remedy(reason)));

function notice({ key, word, tone, title, about, card, reasons, hit }) {
  // The gravest reason is first, and an older, milder one must not date it.
  const since = earliest(reasons.filter((r) => r.effect === reasons[0].effect).map((r) => r.since));
  // With the tone in its key, one that grows graver is drawn anew, and the others need not move.
  return h("article.notice", { key: `${key} ${tone}`, tone },
    h("div.heading", badge(word, tone), h("h2", title), about && h("span.soft", about),
      card && historyButton(card), sinceWhen(since)),
    reasonList(reasons, since),
    hit?.length > 0 && h("p.hit", "On it at the time: ", h("b", hit.join(", "))));
}

function drawTrouble(node, trouble) {
  const simulated = h("article.notice.warn", h("b", "Simulated: these devices do not exist."));
  const unenforced = h("article.notice.warn", { key: "enforce" }, h("b", "Not enforced: schedulers take nothing out."));
  render(byId("notices"), node.resources.simulated && simulated, !node.enforce && unenforced, trouble.map(notice));
}
