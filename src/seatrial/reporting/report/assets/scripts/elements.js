// Builds elements and formats numbers.
// Text from the run is untrusted, so it enters the page only as text nodes, through `element`.

const byId = (id) => document.getElementById(id);
const rounded = (value) => String(Number(value.toPrecision(3)));
const signed = (value) => `${value > 0 ? "+" : ""}${rounded(value)}`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A child that is false, 0, null or empty is left out, so a child can be written as `condition && child`.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function fill(parent, ...children) {
  parent.replaceChildren(...children.filter(Boolean));
}

// `focusKey` names the control among its view's, so that it has the focus again after the view is drawn anew.
function link(address, className, focusKey, ...children) {
  const made = element("a", className, ...children);
  made.href = address;
  made.dataset.focus = focusKey;
  return made;
}

function markCurrent(control, isCurrent) {
  if (isCurrent) control.setAttribute("aria-current", "true");
  return control;
}

function heading(text) {
  const made = element("h2", "", text);
  made.tabIndex = -1;
  return made;
}

function shellWord(text) {
  return /^[\w./:@%+=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

function commandBox(text) {
  const box = element("pre", "command", text);
  box.tabIndex = 0;
  return box;
}

// Sets the config keys and the quoted commands in a sentence as code.
function markCode(sentence) {
  const parts = sentence.textContent.split(/(`[^`]+`|\b[a-z]+(?:\.[a-z_]+)+(?:=\w+)?)/);
  fill(sentence, ...parts.map((part, index) => (index % 2 ? element("code", "", part.replaceAll("`", "")) : part)));
}
