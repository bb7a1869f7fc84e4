import { html } from "../view.js";

export const THEME_CHANGED_EVENT = "rackline:theme";
const THEME_KEY = "rackline.theme";
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  document.documentElement.dataset.theme = localStorage[THEME_KEY] ?? (darkModeQuery.matches ? "dark" : "light");
  dispatchEvent(new Event(THEME_CHANGED_EVENT));
}

function toggleTheme() {
  localStorage[THEME_KEY] = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  applyTheme();
}

darkModeQuery.addEventListener("change", applyTheme);
applyTheme();

export const ThemeSwitch = () => html`
  <button class="plain" onClick=${toggleTheme} aria-label="Switch between light and dark" title="Light or dark">
    <svg width="16" height="16" viewBox="0 0 16 16" aria-hidden="true">
      <circle cx="8" cy="8" r="6.7" fill="none" stroke="currentColor" stroke-width="1.5" />
      <path d="M8 1.5a6.5 6.5 0 0 1 0 13z" fill="currentColor" />
    </svg>
  </button>`;
