// Templates produce DOM nodes, never HTML, so interpolated values are always rendered as text.
import htm from "./vendor/htm/htm.module.js";
import { h } from "preact";

export const html = htm.bind(h);
export { render } from "preact";
export { useEffect, useLayoutEffect, useRef, useState } from "./vendor/preact/hooks.mjs";
