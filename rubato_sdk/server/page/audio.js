// Playback and microphone capture.

const JITTER_BUFFER_SECONDS = 0.15;
const PCM16_SCALE = 32768;

/** Plays PCM chunks in order, until `signal` aborts. */
export class Player {
  #context;
  #output;
  #sampleRate;
  #endTime = 0;
  #seconds = 0;

  constructor(context, sampleRate, signal) {
    this.#context = context;
    this.#sampleRate = sampleRate;
    this.#output = context.createGain();
    this.#output.connect(context.destination);
    signal.addEventListener("abort", () => this.#output.disconnect());
  }

  /** The seconds that have been played. */
  get position() {
    return Math.max(this.#seconds - this.remainingSeconds, 0);
  }

  get remainingSeconds() {
    return Math.max(this.#endTime - this.#context.currentTime, 0);
  }

  /** Schedules the Int16Array `pcm`, and returns it as floats. */
  enqueuePcm(pcm) {
    const samples = Float32Array.from(pcm, (sample) => sample / PCM16_SCALE);
    if (!samples.length) return samples;
    const buffer = this.#context.createBuffer(1, samples.length, this.#sampleRate);
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    if (!this.remainingSeconds) this.#endTime = this.#context.currentTime + JITTER_BUFFER_SECONDS;
    source.connect(this.#output);
    source.start(this.#endTime);
    this.#endTime += buffer.duration;
    this.#seconds += buffer.duration;
    return samples;
  }
}

/** Calls `onChunk` with 20 ms of mono float samples at the context's rate, until `signal` aborts. */
export async function captureMicrophone(context, signal, onChunk) {
  if (!isSecureContext) throw new Error("browsers allow the microphone only on localhost or over HTTPS");
  await context.audioWorklet.addModule("capture-worklet.js");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const source = context.createMediaStreamSource(stream);
  const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });

  function releaseMicrophone() {
    for (const track of stream.getTracks()) track.stop();
    source.disconnect();
    capture.port.onmessage = null;
    capture.port.postMessage("stop");
  }

  capture.port.onmessage = ({ data }) => onChunk(data);
  source.connect(capture);
  if (signal.aborted) releaseMicrophone();  // during the permission prompt
  else signal.addEventListener("abort", releaseMicrophone);
}

/** Returns float `samples` as 16-bit Sun AU, the container with the shortest header. */
export function encodeAu(samples, sampleRate) {
  const view = new DataView(new ArrayBuffer(24 + 2 * samples.length));
  const header = [0x2e736e64, 24, 2 * samples.length, 3, sampleRate, 1];
  header.forEach((field, index) => view.setUint32(4 * index, field));
  samples.forEach((sample, index) => {
    view.setInt16(24 + 2 * index, Math.min(Math.max(sample * PCM16_SCALE, -PCM16_SCALE), PCM16_SCALE - 1));
  });
  return new Blob([view]);
}
