// The theme, confirmations and live figures. Pages and their forms also work without this.
"use strict";

const REFRESH_EVERY = 3000;
const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  root.dataset.theme = localStorage.ferryqTheme ?? (prefersDark.matches ? "dark" : "light");
  const button = document.getElementById("theme");
  if (button) button.textContent = root.dataset.theme === "dark" ? "Light theme" : "Dark theme";
  document.dispatchEvent(new Event("themed"));
}

async function load(address) {
  // Built from the origin, since fetch refuses an address that holds a user name and password.
  const response = await fetch(new URL(address, location.origin + location.pathname));
  if (!response.ok) throw new Error(await response.text());
  return response;
}

// Leaves the keyboard's focus, a selection and the scroll position where they were.
function replace(region, fresh) {
  const selection = getSelection();
  if (!selection.isCollapsed && region.contains(selection.anchorNode)) return;
  if (region.innerHTML === fresh.innerHTML || region.matches(":active")) return;
  const identity = (control) => control.href ?? control.form?.action + control.ariaLabel;
  const focused = region.contains(document.activeElement) && identity(document.activeElement);
  const scrolled = [...region.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  region.replaceChildren(...fresh.childNodes);
  region.querySelectorAll(".scroll").forEach((box, place) => (box.scrollLeft = scrolled[place]));
  const controls = [...region.querySelectorAll("a, button")];
  controls.find((control) => identity(control) === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    if (document.hidden) return;
    const html = await (await load(location.search)).text();
    const page = new DOMParser().parseFromString(html, "text/html");
    for (const region of document.querySelectorAll("[data-live]")) {
      replace(region, page.getElementById(region.id));
    }
    stale.textContent = "";
    document.dispatchEvent(new Event("refreshed"));
  } catch (error) {
    stale.textContent = `These figures are out of date: ${error.message}`;
  } finally {
    setTimeout(refresh, REFRESH_EVERY);
  }
}

applyTheme();
prefersDark.addEventListener("change", applyTheme);

document.addEventListener("DOMContentLoaded", () => {
  applyTheme();
  document.getElementById("theme").addEventListener("click", () => {
    localStorage.ferryqTheme = root.dataset.theme === "dark" ? "light" : "dark";
    applyTheme();
  });
  // A list of messages holds still while it is being read.
  if (document.querySelector(".stack[data-live]")) setTimeout(refresh, REFRESH_EVERY);
});

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
