// A spectrogram that grows as audio arrives. Each column is computed once.

export const COLUMNS_PER_SECOND = 100;
export const ROW_COUNT = 160;
const WINDOW_SECONDS = 0.02;
const MAX_FREQUENCY_HZ = 8000;
const MAX_LEVEL_DB = -22;
const DYNAMIC_RANGE_DB = 68;

/** A radix-2 FFT of `frame` under a Hann window, zero-padded to `fftSize`. */
function computePowerSpectrum(frame, fftSize) {
  const real = new Float32Array(fftSize);
  const imaginary = new Float32Array(fftSize);
  for (let n = 0, reversed = 0; n < frame.length; n++) {
    real[reversed] = frame[n] * Math.sin(Math.PI * n / frame.length) ** 2 / frame.length;
    let bit = fftSize >> 1;
    for (; reversed & bit; bit >>= 1) reversed ^= bit;
    reversed ^= bit;
  }
  for (let half = 1; half < fftSize; half *= 2) {
    for (let k = 0; k < half; k++) {
      const cos = Math.cos(Math.PI * k / half);
      const sin = -Math.sin(Math.PI * k / half);
      for (let a = k, b = k + half; b < fftSize; a += 2 * half, b += 2 * half) {
        const re = real[b] * cos - imaginary[b] * sin;
        const im = real[b] * sin + imaginary[b] * cos;
        real[b] = real[a] - re;
        imaginary[b] = imaginary[a] - im;
        real[a] += re;
        imaginary[a] += im;
      }
    }
  }
  return real.map((re, bin) => re * re + imaginary[bin] ** 2);
}

export class Spectrogram {
  #buffer = new Float32Array(0);
  #sampleCount = 0;
  #columns = [];

  constructor(sampleRate) {
    this.sampleRate = sampleRate;
  }

  get samples() {
    return this.#buffer.subarray(0, this.#sampleCount);
  }

  get seconds() {
    return this.#sampleCount / this.sampleRate;
  }

  appendSamples(samples) {
    if (this.#sampleCount + samples.length > this.#buffer.length) {
      const buffer = new Float32Array(2 * (this.#sampleCount + samples.length));
      buffer.set(this.samples);
      this.#buffer = buffer;
    }
    this.#buffer.set(samples, this.#sampleCount);
    this.#sampleCount += samples.length;
  }

  /** Returns an ImageData of `columnCount` columns. Those with no audio yet are transparent. */
  renderColumns(firstIndex, columnCount) {
    const image = new ImageData(columnCount, ROW_COUNT);
    const pixels = new Uint32Array(image.data.buffer);
    for (let x = 0; x < columnCount; x++) {
      const column = this.#columns[firstIndex + x] ??= this.#computeColumn(firstIndex + x);
      if (!column) break;
      for (let y = 0; y < ROW_COUNT; y++) pixels[y * columnCount + x] = column[y];
    }
    return image;
  }

  /** Returns the column's RGBA pixels from the top, or null if its audio is incomplete. */
  #computeColumn(index) {
    const frameLength = Math.round(WINDOW_SECONDS * this.sampleRate);
    const start = Math.max(Math.round((index + 0.5) / COLUMNS_PER_SECOND * this.sampleRate - frameLength / 2), 0);
    if (start + frameLength > this.#sampleCount) return null;
    const fftSize = 2 ** Math.ceil(Math.log2(frameLength));
    const power = computePowerSpectrum(this.#buffer.subarray(start, start + frameLength), fftSize);
    const colors = new Uint8ClampedArray(4 * ROW_COUNT);
    for (let y = 0; y < ROW_COUNT; y++) {
      const bin = Math.round((1 - y / ROW_COUNT) * MAX_FREQUENCY_HZ / this.sampleRate * fftSize);
      const level = Math.max(1 + (10 * Math.log10(power[bin] + 1e-20) - MAX_LEVEL_DB) / DYNAMIC_RANGE_DB, 0);
      colors.set([255 * level ** 3, 255 * level ** 1.5, 255 * level ** 0.8, 255], 4 * y);
    }
    return new Uint32Array(colors.buffer);
  }
}
