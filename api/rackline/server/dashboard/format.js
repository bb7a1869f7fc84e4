const MISSING_VALUE_TEXT = "–";
const createFormatter = (digitCount) => new Intl.NumberFormat("en", { maximumSignificantDigits: digitCount }).format;
const [formatThreeDigits, formatFourDigits] = [createFormatter(3), createFormatter(4)];
const allowMissing = (format) => (value) => (value == null ? MISSING_VALUE_TEXT : format(value));

function formatWithUnit(value, base, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(value, 1)) / Math.log10(base)));
  return `${formatThreeDigits(value / base ** power)} ${units[power]}`;
}

export const formatCount = allowMissing((value) => value.toLocaleString("en", { maximumFractionDigits: 1 }));
export const formatRounded = allowMissing(formatThreeDigits);
export const formatPercent = allowMissing((fraction) => `${Math.round(fraction * 100)}%`);
export const formatBytes = allowMissing((value) => formatWithUnit(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]));
export const formatBandwidth = allowMissing((value) => formatWithUnit(value, 1000, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"]));
export const formatSeconds = allowMissing((value) => (value < 1 ? `${formatThreeDigits(value * 1000)} ms` : `${formatThreeDigits(value)} s`));
export const formatLoss = allowMissing((value) => {
  const magnitude = Math.abs(value);
  return magnitude !== 0 && (magnitude < 1e-3 || magnitude >= 1e6) ? value.toExponential(2) : formatFourDigits(value);
});

export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalize = (text = "") => text.charAt(0).toUpperCase() + text.slice(1);

/** Returns a label for a domain. Its name is a path, whose last segment may be as short as "a". */
export function formatDomainName(level, domain) {
  const name = domain.split("/").at(-1);
  if (!name) return `no ${level}`;
  return name.toLowerCase().includes(level) ? name : `${level} ${name}`;
}

/** Returns the time from `startTime` to `endTime` (by default, now) in at most two units. */
export function formatDuration(startTime, endTime) {
  if (!startTime) return MISSING_VALUE_TEXT;
  const seconds = Math.max(0, Math.floor(((endTime ? new Date(endTime) : new Date()) - new Date(startTime)) / 1000));
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (seconds < 60) return `${seconds}s`;
  if (minutes < 60) return `${minutes}m ${seconds % 60}s`;
  return hours < 24 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

export const formatAge = (time) => formatDuration(time).split(" ")[0];
