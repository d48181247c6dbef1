// Devices as cards with their partitions, and what each can do.

// Why a card that may be healthy is not on offer, in a word.
const HOLDS = {
  cordoned: "cordoned", paused: "paused", masked: "masked", no_partitions: "no partitions", excluded: "excluded",
  passed_through: "passed through", node_unhealthy: "node unhealthy",
};

function cardsOf(devices) {
  const cards = new Map(devices.filter((d) => !d.partition).map((d) => [d.id, { ...d, parts: [] }]));
  for (const part of devices.filter((device) => device.partition)) {
    if (cards.has(part.parent)) cards.get(part.parent).parts.push(part);
    else cards.set(part.id, { ...part, parts: [] });
  }
  return [...cards.values()];
}

// A split card is never on offer itself; its partitions speak for it.
const units = (device) => (device.parts?.length ? device.parts : [device]);
const takesWork = (device) => units(device).some((unit) => unit.allocatable);
const isCounted = (device) => units(device).some((unit) => unit.in_capacity);
const isIdle = (device) => device.allocatable && device.occupancy === "idle" && !device.pods?.length;
const reasonsOf = (device) => device.reasons.filter((reason) => reason.code !== "partitioned");
const partName = (part) => part.id.slice(part.parent.length + 1);

// A word and a tone, by the daemon's verdict. Green is for what can take work, whatever its health.
function standing(device) {
  const { health } = device, [unit] = units(device);
  const hold = unit.reasons.map((reason) => HOLDS[reason.code]).find(Boolean);
  if (!isCounted(device)) return { word: hold ?? "not counted", tone: "plain" };
  if (takesWork(device)) {
    const isWhole = units(device).every((part) => part.allocatable);
    return isWhole || health !== "healthy" ? { word: health, tone: toneOf(health) } : { word: "partly on offer", tone: "warn" };
  }
  const isWell = ["healthy", "degraded"].includes(unit.health);
  const word = isWell || unit.verdict === "held" ? hold ?? "not on offer" : unit.health;
  return { word: word === "unknown" ? unit.verdict : word, tone: toneOf(unit.verdict) };
}
