// Formats figures for display. An unknown figure is shown as a dash.

export const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

/** @param {(value: number) => string} format @returns {(value: ?number) => string} */
const known = (format) => (value) => (Number.isFinite(value) ? format(value) : UNKNOWN);

export const count = known(whole.format);

/** @param {number} amount @param {string} noun */
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const bytes = known((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= 1024;
  return `${(unit ? short : whole).format(value)} ${units[unit]}`;
});

export const byteRate = known((value) => `${bytes(value)}/s`);

export const micros = known((us) => {
  if (us < 999.5) return `${whole.format(us)} µs`;
  return us < 999_500 ? `${short.format(us / 1e3)} ms` : `${short.format(us / 1e6)} s`;
});

export const duration = known((seconds) => {
  const units = [
    [86_400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const total = Math.round(seconds);
  const at = units.findIndex(([size]) => total >= size);
  if (at < 0) return seconds > 0 ? "under 1 s" : "0 s";
  const [[size, name], smaller] = [units[at], units[at + 1]];
  const amount = Math.floor(total / size);
  const rest = smaller && amount < 10 ? Math.floor((total % size) / smaller[0]) : 0;
  return `${count(amount)} ${name}${rest ? ` ${rest} ${smaller[1]}` : ""}`;
});

/** A share as a percentage, rounded down so that only the whole is 100%. */
export const percent = known((share) =>
  share > 0 && share < 0.001 ? "<0.1%" : `${Math.floor(share * 1000 + 1e-6) / 10}%`,
);

/** A share as a CSS length. @param {number} share */
export const length = (share) => `${(100 * Math.min(1, Math.max(0, share))).toFixed(2)}%`;

const pad = (number, width = 2) => String(number).padStart(width, "0");

/** A time of day, in the browser's time zone. */
export const clock = known((ms) => {
  const at = new Date(ms);
  return `${pad(at.getHours())}:${pad(at.getMinutes())}:${pad(at.getSeconds())}`;
});

/** A date and time. A producer may send a timestamp that is outside the calendar. */
export const timestamp = known((ms) => {
  const at = new Date(ms);
  if (Number.isNaN(at.getTime())) return `${ms} ms`;
  const day = `${at.getFullYear()}-${pad(at.getMonth() + 1)}-${pad(at.getDate())}`;
  return `${day} ${clock(ms)}.${pad(at.getMilliseconds(), 3)}`;
});
