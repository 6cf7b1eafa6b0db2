// Gets events from text, the microphone or a file, shows them, and plays their audio.

import { fetchJson, runSocket } from "./api.js";
import { Player, captureMicrophone, encodeAu } from "./audio.js";
import { Timeline } from "./timeline.js";

const CURSOR_INTERVAL_MS = 50;
const getElement = (id) => document.getElementById(id);
const getSettings = () => ({ depth: getElement("depth").valueAsNumber, rate: getElement("rate").valueAsNumber });
const timeline = new Timeline(getElement("timeline"), getElement("scroll"));
let server;
let audioContext;
let jobController = null;
let stopRecording = null;
/** The latest `file`, with the `events` that it has at `rate`, and their length in `seconds`. */
let clip = null;

function showStatus(text, isError = false) {
  getElement("status").textContent = text;
  getElement("status").className = isError ? "error" : "";
}

function showControls() {
  const isRecording = Boolean(stopRecording);
  getElement("record").textContent = isRecording ? "Finish" : "Record";
  getElement("record").classList.toggle("recording", isRecording);
  getElement("play").textContent = jobController ? "Stop" : "Play";
  getElement("play").disabled = isRecording || !(jobController || clip);
  getElement("settings").disabled = isRecording;
  for (const id of ["depth", "rate"]) getElement(`${id}-value`).value = getElement(id).value;
}

function showLatency(label, seconds) {
  getElement("latency-label").textContent = label;
  getElement("latency").textContent = `${Math.round(1000 * seconds)} ms`;
}

/** Aborts the previous job, and runs `job`. Its signal also aborts when it ends. */
async function startJob(job) {
  jobController?.abort();
  const controller = jobController = new AbortController();
  stopRecording = null;
  audioContext ??= new AudioContext();
  audioContext.resume();
  showControls();
  let failure;
  try {
    await job(controller.signal);
  } catch (error) {
    failure = error;
  }
  if (controller !== jobController) return;
  if (controller.signal.aborted) showStatus("stopped");
  else showStatus(failure?.message ?? "done", Boolean(failure));
  controller.abort();
  jobController = stopRecording = null;
  timeline.setCursor(null);
  showControls();
}

/** A fixed-rate codec has no duration token. */
function convertToIds({ duration, codes }) {
  const values = server.fixed_duration ? codes : [duration - 1, ...codes];
  return values.map((value, position) => server.slot_edges[position] + value);
}

function parseEvents({ durations, codes }) {
  return durations.map((duration, index) => ({ duration, codes: codes[index] }));
}

/** Shows the totals of `events` beside their budget. Generated speech has no budget. */
function showTotals(events, budget) {
  const tokenCount = events.length && events.length * convertToIds(events[0]).length;
  getElement("events").textContent = `${events.length} / ${budget?.events ?? "–"}`;
  getElement("token-count").textContent = `${tokenCount} / ${budget?.tokens ?? "–"}`;
}

async function showBudget(seconds, signal) {
  const budget = await fetchJson("api/budget", { seconds, ...getSettings() }, { signal });
  getElement("bitrate").textContent = Math.round(budget.bitrate);
  getElement("context").textContent = `${budget.context_seconds.toFixed(1)} s`;
  return budget;
}

function clearEvents(sampleRate, isLive = false) {
  timeline.reset(sampleRate, isLive);
  getElement("timeline").scrollIntoView({ block: "nearest" });
  getElement("tokens").replaceChildren();
  showTotals([]);
}

function appendEvents(events) {
  const list = getElement("tokens");
  for (const { duration, codes } of events) {
    const seconds = duration / server.grid;
    const line = document.createElement("div");
    const label = document.createElement("b");
    label.textContent = `${Math.round(1000 * seconds)} ms`.padStart(7);
    line.append(label, codes.map((code) => `${code}`.padStart(5)).join(""));
    list.append(line);
    timeline.eventEndTimes.push((timeline.eventEndTimes.at(-1) ?? 0) + seconds);
  }
  list.scrollTop = list.scrollHeight;
  timeline.requestDraw();
}

/** Keeps the timeline's audio and `events`, so that they can be replayed or encoded again. */
function keepClip(events, isGenerated) {
  const { samples, sampleRate, seconds } = timeline.spectrogram;
  if (events.length) clip = { file: encodeAu(samples, sampleRate), rate: getSettings().rate, events, seconds, isGenerated };
}

/**
 * Plays the PCM of a socket whose first message has the sample rate. `onMessage` gets its JSON
 * messages, as in `runSocket`. Resolves when playback ends.
 */
async function playSocket(path, parameters, signal, onMessage) {
  const startTime = performance.now();
  let player;
  const cursorTimer = setInterval(() => player && timeline.setCursor(player.position), CURSOR_INTERVAL_MS);
  signal.addEventListener("abort", () => clearInterval(cursorTimer));
  await runSocket(path, parameters, signal, (message, socket) => {
    if (!player) {
      player = new Player(audioContext, message.sample_rate, signal);
      clearEvents(message.sample_rate);
    }
    if (!(message instanceof Int16Array)) return onMessage(message, socket);
    if (!timeline.spectrogram.seconds) {
      showLatency("first audio", (performance.now() - startTime) / 1000);
      showStatus("playing");
    }
    timeline.spectrogram.appendSamples(player.enqueuePcm(message));
  });
  await new Promise((resolve) => {
    setTimeout(resolve, 1000 * player.remainingSeconds);
    signal.addEventListener("abort", resolve);
  });
}

function applyVoiceSettings() {
  getElement("depth").value = server.voice.depth;
  getElement("rate").value = server.voice.rate;
  showControls();
}

async function speakText(signal) {
  const events = [];
  applyVoiceSettings();
  showStatus("generating");
  await showBudget(1, signal);
  await playSocket("v1/speak", { voice: getElement("voice").value, events: true }, signal, (message, socket) => {
    if (message.type === "ready") {
      clip = null;
      socket.send(JSON.stringify({ type: "text", text: getElement("text").value }));
      socket.send(JSON.stringify({ type: "finish" }));
    } else if (message.type === "events") {
      const newEvents = parseEvents(message);
      events.push(...newEvents);
      appendEvents(newEvents);
      showTotals(events);
    } else if (message.type === "words") {
      timeline.words.push(...message.words);
    } else if (message.type === "done") {
      keepClip(events, true);
      return true;
    }
  });
}

async function recordMicrophone(signal) {
  const { sampleRate } = audioContext;
  const captureController = new AbortController();
  const events = [];
  let readySocket;

  function finishStream() {
    captureController.abort();
    readySocket.send(JSON.stringify({ type: "finish" }));
    stopRecording = null;
    showStatus("encoding");
    showControls();
  }

  function sendChunk(samples) {
    if (!readySocket) return;
    const { spectrogram } = timeline;
    if (spectrogram.seconds + samples.length / sampleRate > server.max_recording_seconds) return finishStream();
    readySocket.send(samples);
    spectrogram.appendSamples(samples);
    timeline.setCursor(spectrogram.seconds);
  }

  stopRecording = () => readySocket ? finishStream() : jobController.abort();
  showStatus("waiting for the microphone");
  showControls();
  await showBudget(1, signal);
  await captureMicrophone(audioContext, AbortSignal.any([signal, captureController.signal]), sendChunk);
  if (!signal.aborted) showStatus("loading the encoder");
  const parameters = { sample_rate: sampleRate, sample_format: "float32", ...getSettings() };
  await runSocket("v1/encode", parameters, signal, (message, socket) => {
    if (message.type === "ready") {
      clip = null;
      readySocket = socket;
      clearEvents(sampleRate, true);
      showLatency("encoder latency", message.latency);
      showStatus("listening");
    } else if (message.type === "events") {
      const newEvents = parseEvents(message);
      events.push(...newEvents);
      appendEvents(newEvents);
      showTotals(events);
    }
  });
  keepClip(events, false);
  if (clip) showTotals(events, await showBudget(clip.seconds, signal));
}

/** Plays `source`'s events, after encoding its file if the settings need other ones. */
async function playClip(source, signal) {
  const { depth, rate } = getSettings();
  if (source.rate !== rate || source.events[0].codes.length < depth) {
    showStatus("encoding");
    const encoding = await fetchJson("api/encode", { rate }, { method: "POST", body: source.file, signal });
    source = { file: source.file, rate, events: parseEvents(encoding), seconds: encoding.seconds };
  }
  clip = source;
  // The codes at a smaller depth are a prefix of those at a greater one.
  const events = source.events.map(({ duration, codes }) => ({ duration, codes: codes.slice(0, depth) }));
  const budget = await showBudget(source.seconds, signal);
  await playSocket("v1/decode", { depth }, signal, (_, socket) => {
    for (const event of events) socket.send(JSON.stringify(convertToIds(event)));
    socket.send(JSON.stringify([server.end_id]));
    appendEvents(events);
    getElement("tokens").scrollTop = 0;
    showTotals(events, source.isGenerated ? null : budget);
  });
}

function loadFile(file) {
  if (file) startJob((signal) => playClip({ file }, signal));
}

function addListeners() {
  const replayClip = () => startJob((signal) => clip ? playClip(clip, signal) : showBudget(1, signal));
  getElement("speak").onsubmit = (event) => {
    event.preventDefault();
    startJob(speakText);
  };
  getElement("record").onclick = () => stopRecording ? stopRecording() : startJob(recordMicrophone);
  getElement("play").onclick = () => jobController ? jobController.abort() : replayClip();
  getElement("file").onchange = ({ target }) => {
    loadFile(target.files[0]);
    target.value = "";  // so that choosing the same file again is a change
  };
  getElement("settings").oninput = showControls;
  getElement("settings").onchange = replayClip;
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    loadFile(event.dataTransfer.files[0]);
  };
}

async function initializePage() {
  server = await fetchJson("api/status");
  getElement("model").textContent = `model ${server.model} · codec ${server.codec}`;
  getElement("voice").replaceChildren(...server.voices.map((name) => new Option(name, name)));
  getElement("voice-field").hidden = server.voices.length < 2;
  getElement("depth").max = server.max_depth;
  Object.assign(getElement("rate"), { min: server.min_rate, max: server.max_rate, disabled: Boolean(server.fixed_duration) });
  applyVoiceSettings();
  await showBudget(1);
  addListeners();
  getElement("sources").disabled = false;
  showStatus("ready");
}

initializePage().catch((error) => showStatus(error.message, true));
