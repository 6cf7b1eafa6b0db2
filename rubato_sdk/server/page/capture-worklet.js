// Runs on the audio thread, and posts the microphone's samples in chunks of 20 ms.

const CHUNK_SECONDS = 0.02;

class CaptureProcessor extends AudioWorkletProcessor {
  #chunk = new Float32Array(Math.round(CHUNK_SECONDS * sampleRate));
  #sampleCount = 0;
  #isActive = true;

  constructor() {
    super();
    this.port.onmessage = () => { this.#isActive = false; };
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#chunk[this.#sampleCount++] = sample;
      if (this.#sampleCount === this.#chunk.length) {
        this.port.postMessage(this.#chunk);
        this.#sampleCount = 0;
      }
    }
    return this.#isActive;
  }
}

registerProcessor("capture", CaptureProcessor);
