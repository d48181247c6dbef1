// Remedies, with a button that copies each of their commands.

const COPIED_MS = 2000;

// What lies between backticks goes through `code`.
const withCode = (text, code = (words) => h("code", words)) =>
  text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? code(part) : withPlainTimes(part)));

// For remedies alone: a message may quote anyone's words, which must not pass for advice.
// Only the commands that are safe to paste get a button.
const remedy = ({ remedy: text, commands = [] }) => text && text !== "None." && h("p.remedy", withCode(text,
  (words) => ([words, `${words} &&`].some((line) => commands.includes(line)) ? copyable(words) : h("code", words))));

const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

function copyable(words) {
  const button = h("button", { type: "button", "aria-label": `Copy ${words}`, onclick: copy });
  return h("span.command", h("code", words), button);
}

async function copy({ currentTarget: button }) {
  const code = button.previousSibling;
  let outcome = "Copied";
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Over plain HTTP there is no such API. If the older one fails too, Ctrl+C is all that is left.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) outcome = "Selected";
  }
  // The style sheet writes the label, which keeps it out of a sentence that is selected and copied.
  button.dataset.outcome = outcome;
  render(byId("spoken"), `${outcome}: ${code.textContent}`);
  setTimeout(() => delete button.dataset.outcome, COPIED_MS);
}
