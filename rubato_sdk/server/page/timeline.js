// Draws events and words over a spectrogram. The view scrolls when the audio is too long for it.

import { COLUMNS_PER_SECOND, ROW_COUNT, Spectrogram } from "./spectrogram.js";

const MIN_VIEW_SECONDS = 3;
const MIN_PIXELS_PER_SECOND = 110;
const CURSOR_FRACTION = 0.85;
const MAX_EVENT_LAG_SECONDS = 1.2;
const EVENT_STRIP_HEIGHT = 16;
const AXIS_HEIGHT = 20;
const ACCENT_COLOR = "#ffb454";

export class Timeline {
  #canvas;
  #scrollInput;
  #image = new OffscreenCanvas(1, ROW_COUNT);
  #isDrawPending = false;
  #cursorSeconds = null;
  #isLive = false;

  constructor(canvas, scrollInput) {
    this.#canvas = canvas;
    this.#scrollInput = scrollInput;
    scrollInput.oninput = () => this.requestDraw();
    new ResizeObserver(() => this.requestDraw()).observe(canvas);
    this.reset(24_000);
  }

  /** Clears the timeline. A live one has a fixed scale, since its length is unknown. */
  reset(sampleRate, isLive = false) {
    this.spectrogram = new Spectrogram(sampleRate);
    this.eventEndTimes = [];
    this.words = [];
    this.#isLive = isLive;
    this.#scrollInput.value = 0;
    this.requestDraw();
  }

  /** Moves the cursor, which the view follows, or hides it if `seconds` is null. */
  setCursor(seconds) {
    this.#cursorSeconds = seconds;
    this.#isLive &&= seconds !== null;
    this.requestDraw();
  }

  requestDraw() {
    if (this.#isDrawPending) return;
    this.#isDrawPending = true;
    requestAnimationFrame(() => {
      this.#isDrawPending = false;
      this.#drawView();
    });
  }

  #updateView(width) {
    const seconds = Math.max(this.spectrogram.seconds, this.eventEndTimes.at(-1) ?? 0);
    const maxViewSeconds = width / MIN_PIXELS_PER_SECOND;
    const viewSeconds = this.#isLive ? maxViewSeconds : Math.min(Math.max(seconds, MIN_VIEW_SECONDS), maxViewSeconds);
    const scroll = this.#scrollInput;
    scroll.max = Math.max(seconds - viewSeconds, 0);
    scroll.hidden = seconds <= viewSeconds;
    if (this.#cursorSeconds !== null) {
      // The latest events stay in view even if the server falls behind the microphone.
      const focusSeconds = Math.min(this.#cursorSeconds, (this.eventEndTimes.at(-1) ?? 0) + MAX_EVENT_LAG_SECONDS);
      scroll.value = focusSeconds - CURSOR_FRACTION * viewSeconds;
    }
    return { startSeconds: scroll.valueAsNumber, viewSeconds };
  }

  #drawView() {
    const canvas = this.#canvas;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    const { startSeconds, viewSeconds } = this.#updateView(width);
    const toX = (seconds) => (seconds - startSeconds) / viewSeconds * width;
    const bottom = height - AXIS_HEIGHT;

    const firstColumn = Math.floor(startSeconds * COLUMNS_PER_SECOND);
    const columnCount = Math.ceil(viewSeconds * COLUMNS_PER_SECOND) + 1;
    this.#image.width = columnCount;
    this.#image.getContext("2d").putImageData(this.spectrogram.renderColumns(firstColumn, columnCount), 0, 0);
    const imageWidth = columnCount / COLUMNS_PER_SECOND / viewSeconds * width;
    context.drawImage(this.#image, toX(firstColumn / COLUMNS_PER_SECOND), EVENT_STRIP_HEIGHT, imageWidth, bottom - EVENT_STRIP_HEIGHT);

    this.#drawEvents(context, toX, bottom);
    this.#drawWords(context, toX);
    context.fillStyle = "#9aa3b2";
    for (let second = Math.ceil(startSeconds); second < startSeconds + viewSeconds; second++) {
      context.fillRect(toX(second), bottom, 1, 5);
      context.fillText(`${second} s`, toX(second) + 4, height - 5);
    }
    if (this.#cursorSeconds !== null) {
      context.fillStyle = "#fff";
      context.fillRect(toX(this.#cursorSeconds) - 1, 0, 2, bottom);
    }
  }

  #drawEvents(context, toX, bottom) {
    let left = Math.round(toX(0));
    for (const endTime of this.eventEndTimes) {
      const right = Math.round(toX(endTime));
      context.fillStyle = ACCENT_COLOR;
      context.fillRect(left + 1, 3, Math.max(right - left - 2, 1), EVENT_STRIP_HEIGHT - 6);
      context.fillStyle = `${ACCENT_COLOR}44`;
      context.fillRect(right - 1, EVENT_STRIP_HEIGHT, 1, bottom - EVENT_STRIP_HEIGHT);
      left = right;
    }
  }

  /** Labels alternate between two rows, so that short words do not overlap. */
  #drawWords(context, toX) {
    this.words.forEach(({ text, start }, index) => {
      const top = EVENT_STRIP_HEIGHT + 4 + 20 * (index % 2);
      context.fillStyle = "#000b";
      context.fillRect(toX(start), top, context.measureText(text).width + 6, 17);
      context.fillStyle = "#fff";
      context.fillText(text, toX(start) + 3, top + 13);
    });
  }
}
