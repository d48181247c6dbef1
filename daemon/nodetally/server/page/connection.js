// Asking the daemon, with its token if it wants one.

const TIMEOUT_MS = 4000, HISTORY_TIMEOUT_MS = 20_000;
const MAX_TOKEN_LENGTH = 4096;

// Only a token that was accepted is stored. `refusal` is what the form has to say.
const access = { token: storedToken(), wasAccepted: true, refusal: "" };

// A browser may forbid storage. The token then lasts until the page is left.
function storedToken() {
  try {
    const token = sessionStorage.getItem("token");
    return token && !faultOf(token) ? token : null;
  } catch {
    return null;
  }
}

function storeToken(token) {
  try {
    if (token) sessionStorage.setItem("token", token);
    else sessionStorage.removeItem("token");
  } catch {
    // As above.
  }
}

function faultOf(token) {
  if (token.length > MAX_TOKEN_LENGTH) {
    return `That is too long for a token: it has ${token.length} characters, and the most is ${MAX_TOKEN_LENGTH}.`;
  }
  return /^[!-~]+$/.test(token) ? "" : "That cannot be the token, which is one word of printable ASCII characters.";
}

function offerToken(token) {
  const refusal = faultOf(token);
  Object.assign(access, { token: refusal ? null : token, wasAccepted: false, refusal });
}

function noteAccepted() {
  Object.assign(access, { wasAccepted: true, refusal: "" });
  storeToken(access.token);
}

// Whether the status calls for the form. A proxy may refuse a long header that the daemon would take.
function noteRefused(status) {
  if (status !== 401 && !(status === 431 && access.token)) return false;
  storeToken(null);
  if (status === 431) access.refusal = "With that token, the request was refused as too large.";
  else if (access.token && !access.wasAccepted) access.refusal = "That token was refused.";
  else if (access.token) access.refusal = "The token is no longer accepted. It may have been replaced.";
  return true;
}

// An error has a `status` if there was an answer.
async function ask(path, timeout = TIMEOUT_MS) {
  const headers = access.token ? { Authorization: `Bearer ${access.token}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(timeout) });
  if (!response.ok) throw Object.assign(new Error(path), { status: response.status });
  const offset = Date.parse(response.headers.get("date")) - Date.now();
  // The events have that header. It is good to a second, and the clock must not jitter with it.
  if (Math.abs(offset - clock.offset) > 3000) clock.offset = offset;
  return { ...await response.json(), digest: response.headers.get("nodetally-history") };
}

// The history is large, so all of it is asked for only when it has changed.
async function askForNode(known) {
  const node = await ask("v1/node");
  const isCurrent = known?.digest && known.digest === (await ask("v1/events?limit=1")).digest;
  const { events, digest } = isCurrent ? known : await ask("v1/events", HISTORY_TIMEOUT_MS);
  return { node, events, digest };
}
