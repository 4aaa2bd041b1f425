// Keeps an action from meeting a page that is changing under it.
//
// An action that reads the page, such as saving a search, first waits until the page has settled. An action that
// changes the page happens once for a double click, although the first click may put another control under the pointer.

import { reported } from "./notices.js";

const DOUBLE_TAP = { milliseconds: 350, pixels: 20 };
const underWay = new Set();
let lastClick = null;

/** Announce work that will change what the page shows, so that `untilSettled` waits for it. Returns the promise. */
export function changing(promise) {
  const ended = Promise.allSettled([promise]).then(() => underWay.delete(ended));
  underWay.add(ended);
  return promise;
}

/** Resolve once the page shows the outcome of everything that the user has typed, moved or clicked. */
export async function untilSettled({ keepsFocus = false } = {}) {
  // A field reports its value when it loses the focus, which a tap on a button does not cause in every browser.
  if (!keepsFocus && document.activeElement.matches("input[type=number], input[type=text]")) document.activeElement.blur();
  while (underWay.size) await Promise.all(underWay);
}

/** Like `debounced`, for a control whose pause counts as work under way. */
export function afterPause(work, milliseconds) {
  let calls = 0;
  return (...values) => {
    const call = ++calls;
    changing(new Promise((resolve) => setTimeout(resolve, milliseconds)).then(() => call === calls && work(...values)));
  };
}

/** Wrap a control's handler so that its errors are shown, and so that the control does nothing while it is running. */
export function once(work) {
  let isRunning = false;
  return reported(async (event) => {
    event?.preventDefault();
    if (isRunning) return;
    isRunning = true;
    try {
      await work(event);
    } finally {
      isRunning = false;
    }
  });
}

/** Some browsers do not count taps in `detail`. */
function isSecondClick(event) {
  if (event.pointerType !== "touch" || !lastClick) return event.detail > 1;
  return event.timeStamp - lastClick.time < DOUBLE_TAP.milliseconds && Math.hypot(event.clientX - lastClick.x, event.clientY - lastClick.y) < DOUBLE_TAP.pixels;
}

// Controls within an element of the class "repeats", such as the zoom buttons, are meant to be clicked in quick
// succession.
addEventListener("click", (event) => {
  const control = event.target.closest("button, a");
  if (control && event.isTrusted && isSecondClick(event) && !(control === lastClick?.control && control.closest(".repeats"))) {
    event.preventDefault();
    event.stopPropagation();
  } else if (event.detail) lastClick = { control, time: event.timeStamp, x: event.clientX, y: event.clientY };
}, true);

// After an edit the focus moves to the next case's button, which a key that is held down would press too.
addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && !event.target.closest(".repeats") && event.preventDefault(), true);
