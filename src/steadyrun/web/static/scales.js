// Ticks, ranges and look-ups for the axes of a chart.

function roundTicks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.ceil(low / gap);
  return Array.from(
    { length: Math.floor(high / gap) - first + 1 },
    (_, i) => (first + i) * gap || 0,
  );
}

function logTicks(low, high, count) {
  if (high / low < 8) return roundTicks(low, high, count);
  const [from, to] = [Math.log10(low), Math.log10(high)];
  if (to - from > count / 2) return roundTicks(from, to, count, 1).map((power) => 10 ** power);
  return roundTicks(Math.floor(from), to, count, 1)
    .flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power))
    .filter((tick) => tick >= low && tick <= high);
}

const tickText = (value) =>
  Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? compact.format(value) : number(value);

/** The index of the step nearest to `step`. */
function nearest(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

/** The lowest and highest value between two steps; on a log scale, of the positive ones. */
function extent(lines, { first, last }, logarithmic) {
  let [low, high] = [Infinity, -Infinity];
  for (const { steps, values, lows = values, highs = values } of lines) {
    for (let i = nearest(steps, first), end = nearest(steps, last); i <= end; i++) {
      if (!logarithmic || lows[i] > 0) low = Math.min(low, lows[i]);
      high = Math.max(high, highs[i]);
    }
  }
  return low <= high ? [low, high] : null;
}
