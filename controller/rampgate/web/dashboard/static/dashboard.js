// Keeps a page current, and sends commands and labels to the admin API.
// The server renders all markup. Nothing here turns a string into HTML but its answers.
"use strict";

const POLL_MS = 2000;
const TIMEOUT_MS = 8000;
const $ = (selector) => document.querySelector(selector);

// A browser may refuse storage, and a rollback must not depend on it.
function remembered(name, value) {
  try {
    if (value !== undefined) localStorage.setItem(`rampgate-${name}`, value);
    return localStorage.getItem(`rampgate-${name}`) ?? "";
  } catch {
    return "";
  }
}

document.documentElement.dataset.theme = remembered("theme");

function switchTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
  remembered("theme", root.theme);
}

// Changes only what differs, so focus, selection and typed text survive. An element with another
// data-key is replaced: the focus on "Pause" must never turn into one on "Approve".
function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (!(node instanceof Element) || node.nodeName !== wanted.nodeName || node.dataset.key !== wanted.dataset.key) {
    node.replaceWith(wanted);
    return;
  }
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const children = [...wanted.childNodes];
  const keys = new Set(children.map((child) => child.dataset?.key).filter(Boolean));
  children.forEach((child, index) => {
    const key = child.dataset?.key;
    const present = node.childNodes[index];
    const twin = key && [...node.children].find((each) => each.dataset.key === key);
    if (twin) {
      while (node.childNodes[index] !== twin) node.childNodes[index].remove();
      patch(twin, child);
    } else if (!present || keys.has(present.dataset?.key)) node.insertBefore(child, present ?? null);
    else patch(present, child);
  });
  while (node.childNodes.length > children.length) node.lastChild.remove();
}

async function call(url, options) {
  const answer = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Error("The controller does not answer.");
  });
  if (answer.ok) return answer;
  if (answer.status === 401) throw new Error("Reload the page to sign in again.");
  const { detail } = await answer.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The server answered ${answer.status}.`);
}

function post(url, body) {
  return call(url, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
}

function tell(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

let currentAt = new Date();
let refreshes = 0;

async function refresh() {
  const turn = ++refreshes;
  try {
    const text = await (await call(location.href)).text();
    if (turn !== refreshes) return;
    const page = new DOMParser().parseFromString(text, "text/html");
    patch($("main"), page.querySelector("main"));
    document.title = page.title;
    currentAt = new Date();
    tell($("#stale"), "");
  } catch (error) {
    tell($("#stale"), `Not updated since ${currentAt.toLocaleTimeString()}. ${error.message}`);
  }
  showPulse();
}

const isLive = () => "live" in $("main").dataset;
const showPulse = () => ($("#pulse").hidden = !isLive() || !$("#stale").hidden);

async function keepCurrent() {
  if (isLive() && !document.hidden) await refresh();
  setTimeout(keepCurrent, POLL_MS);
}

// What is sent is fixed when the dialog opens, however the page changes behind it. So is its id,
// which lets it be sent again after a lost answer. The dialog closes once the command has applied.
function confirmCommand(button) {
  const dialog = $("#confirm"), form = $("#confirm form"), submit = $("#confirmed");
  const { command, effect, fields } = button.dataset;
  const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
  form.reset();
  form.reason.required = command === "promote";
  if (form.by) form.by.value = remembered("name");
  $("#confirm-title").textContent = `${button.textContent}: ${form.dataset.name}`;
  $("#confirm-effect").textContent = effect;
  submit.textContent = button.textContent;
  submit.className = command === "rollback" ? "danger" : "primary";
  tell($("#confirm-problem"), "");
  form.onsubmit = async (event) => {
    event.preventDefault();
    const by = form.by?.value.trim();
    if (by) remembered("name", by);
    const given = { ...JSON.parse(fields), id, reason: form.reason.value.trim() || null, by: by || null };
    submit.disabled = true;
    try {
      const { results: [result] } = await (await post(form.dataset.url, { [command]: given })).json();
      if (result?.outcome === "applied") dialog.close();
      else tell($("#confirm-problem"), result?.message ?? "It has no result yet. Send it again to ask.");
    } catch (error) {
      tell($("#confirm-problem"), error.message);
    }
    submit.disabled = false;
    refresh();
  };
  dialog.showModal();
}

let labelling = false;

async function label(button) {
  if (labelling) return;
  labelling = true;
  const { url, next } = button.closest(".review").dataset;
  const word = (yes) => (yes ? "yes" : "no");
  try {
    const given = { label: button.dataset.label === "true", by: remembered("name") || null };
    const { label, verdict } = await (await post(url, given)).json();
    const judged = verdict.passed === null ? "was unsure" : `said ${word(verdict.passed)}`;
    history.replaceState(null, "", next);
    await refresh();
    tell($("#labelled"), `You said ${word(label)} to the last one. The judge ${judged}. ${verdict.reason}`);
  } catch (error) {
    tell($("#labelled"), `That label was not stored. ${error.message}`);
  }
  labelling = false;
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.id === "theme") switchTheme();
  else if (button?.id === "cancel") $("#confirm").close();
  else if (button?.dataset.command) confirmCommand(button);
  else if (button?.dataset.label) label(button);
});

document.addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  if (/^[a-z]$/i.test(event.key)) $(`[aria-keyshortcuts="${event.key.toLowerCase()}"]`)?.click();
});

document.addEventListener("visibilitychange", () => !document.hidden && isLive() && refresh());

document.addEventListener("DOMContentLoaded", () => {
  showPulse();
  setTimeout(keepCurrent, POLL_MS);
});
