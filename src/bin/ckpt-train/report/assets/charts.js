// Axes with a hover, and the line and bar charts.

/**
 * @typedef {object} Axis
 * @property {number} from
 * @property {number} to
 * @property {string} title
 * @property {boolean} [whole] Whether ticks must be integers.
 *
 * @typedef {object} Frame Pixels, and the scales that give them.
 * @property {(value: number) => number} x
 * @property {(value: number) => number} y
 * @property {number} left
 * @property {number} right
 * @property {number} top
 * @property {number} bottom
 *
 * @typedef {object} Plot
 * @property {string} label For screen readers.
 * @property {Axis} x
 * @property {Axis} y
 * @property {number} height
 * @property {number} [gutter] Room between the plot and its horizontal axis.
 * @property {(frame: Frame) => Child[]} draw
 * @property {(x: number) => Child[]} describe The tooltip for a place on the horizontal axis.
 */

/** @type {(axis: Axis, most: number) => [number, string][]} Round values, and their labels. */
function ticks({ from, to, whole }, most) {
  const rough = Math.max((to - from) / most, whole ? 1 : Number.MIN_VALUE);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(from / step);
  const digits = Math.min(12, Math.max(0, -Math.floor(Math.log10(step))));
  const values = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
  return values.map((value) => [value, value < 1e9 ? figure(value, digits) : value.toExponential(0)]);
}

/** @type {(values: number[], title: string) => Axis} An axis that holds the values, with some air. */
function around(values, title) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const air = 0.06 * Math.max(high - low, 0.05 * Math.abs(high)) || 1;
  return { from: Math.max(low - air, Math.min(low, 0)), to: high + air, title };
}

/** @type {(plot: Plot, width: number) => SVGElement} */
function drawPlot(plot, width) {
  const { x, y, height, gutter = 0 } = plot;
  const levels = ticks(y, height / 45);
  const left = 12 + 6.5 * Math.max(3, ...levels.map((tick) => tick[1].length));
  const right = width - 10;
  const top = 22;
  const bottom = height - 34 - gutter;
  /** @type {Frame} */
  const frame = {
    left, right, top, bottom,
    x: (value) => left + ((value - x.from) / (x.to - x.from)) * (right - left),
    y: (value) => bottom - ((value - y.from) / (y.to - y.from)) * (bottom - top),
  };
  const cursor = svg("line", { class: "cursor", y1: top, y2: bottom + gutter, visibility: "hidden" });
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, height, role: "img", "aria-label": plot.label },
    svg("text", { x: 0, y: 11 }, y.title),
    svg("text", { x: right, y: height - 3, "text-anchor": "end" }, x.title),
    ...levels.flatMap(([value, text]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: frame.y(value), y2: frame.y(value) }),
      svg("text", { x: left - 6, y: frame.y(value) + 4, "text-anchor": "end" }, text),
    ]),
    ...ticks(x, width / 85).map(([value, text]) => {
      const anchor = frame.x(value) + 3.5 * text.length > width ? "end" : "middle";
      return svg("text", { x: frame.x(value), y: bottom + gutter + 15, "text-anchor": anchor }, text);
    }),
    ...plot.draw(frame),
    cursor,
  );
  /** @type {(event: PointerEvent) => void} */
  const point = (event) => {
    const at = Math.min(right, Math.max(left, event.clientX - picture.getBoundingClientRect().left));
    filled(cursor, { x1: at, x2: at, visibility: "visible" }, []);
    showTip(event, plot.describe(x.from + ((at - left) / (right - left)) * (x.to - x.from)));
  };
  picture.addEventListener("pointermove", point);
  picture.addEventListener("pointerdown", point);
  picture.addEventListener("pointerleave", (event) => {
    cursor.setAttribute("visibility", "hidden");
    // A finger leaves as soon as it lifts, so its tooltip stays until the page scrolls.
    tip.hidden ||= event.pointerType !== "touch";
  });
  return picture;
}

/** @type {(plot: Plot, kind: string) => HTMLElement} Drawn again at each width, so that its text never shrinks. */
function chart(plot, kind) {
  const holder = html("div", { class: `chart ${kind}`, style: `height: ${plot.height}px` });
  new ResizeObserver(() => holder.replaceChildren(drawPlot(plot, Math.max(200, holder.clientWidth)))).observe(holder);
  return holder;
}

/** @type {(points: number[][]) => string} */
const polyline = (points) => points.map(([x, y], index) => `${index ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`).join("");

/** @type {(runs: Run[]) => Child} */
function lossChart(runs) {
  const curves = runs.flatMap(({ plan: { mode }, losses, validation_losses }) => [
    { mode, points: losses, name: runs.length > 1 ? mode : "training", dots: losses.length === 1, validates: false },
    { mode, points: validation_losses, name: `${runs.length > 1 ? mode : ""} validation`, dots: true, validates: true },
  ]).filter((curve) => curve.points.length);
  const all = curves.flatMap((curve) => curve.points);
  if (!all.length) return null;
  /** @type {Plot} */
  const plot = {
    label: "Loss by step",
    x: { ...around(all.map((point) => point.step), "step"), whole: true },
    y: around(all.map((point) => point.loss), "loss"),
    height: 260,
    draw: ({ x, y }) =>
      curves.flatMap(({ mode, points, dots, validates }, index) => {
        const style = colour(validates && runs.length === 1 ? "both" : runs.length === 1 ? "auto" : mode);
        // Recomputation changes no bit, so the later curves are dashed to show the ones beneath them.
        const dashes = index > 0 && ["checkpoint", "both"].includes(mode) ? "5 5" : "none";
        const path = polyline(points.map((point) => [x(point.step), y(point.loss)]));
        return dots
          ? points.map((point) => svg("circle", { class: "fill", style, cx: x(point.step), cy: y(point.loss), r: 3.5 }))
          : [svg("path", { class: "curve", style, d: path, "stroke-dasharray": dashes })];
      }),
    describe: (step) => {
      const rows = curves.map(({ name, points }) => {
        const near = points.reduce((a, b) => (Math.abs(b.step - step) < Math.abs(a.step - step) ? b : a));
        const mean = near.count > 1 ? `, mean of ${near.count}` : "";
        return [`${name}, step ${figure(near.step)}${mean}`, figure(near.loss, 4)];
      });
      return [tipTable(rows)];
    },
  };
  const keys = runs.length > 1
    ? runs.map(({ plan: { mode } }) => [mode, mode, ["checkpoint", "both"].includes(mode) ? "dashed" : "line"])
    : curves.map(({ name, validates }) => [name, validates ? "both" : "auto", validates ? "" : "line"]);
  const help = runs.length > 1 ? "From the same weights and batches. Dots are validation." : "";
  return section("Loss", help, legend(keys), chart(plot, "loss"));
}

/** @type {(sweep: Tradeoff[], plan: Plan) => Child} */
function sweepChart(sweep, plan) {
  if (sweep.length < 2) return null;
  const points = sweep.map((row) => [row.budget_bytes / MIB, row.predicted_time_ratio]);
  const axis = around(points.map((point) => point[0]), "budget, MiB");
  /** @type {Plot} */
  const plot = {
    label: "Predicted time by budget",
    x: axis,
    y: around(points.map((point) => point[1]), "time (baseline = 1)"),
    height: 240,
    draw: ({ x, y }) => {
      const stairs = points.flatMap(([budget, ratio], index) =>
        [budget, points[index + 1]?.[0] ?? axis.to].map((end) => [x(end), y(ratio)]));
      const [cx, cy] = [x(plan.predicted_peak_bytes / MIB), y(plan.predicted_time_ratio)];
      return [
        svg("path", { class: "curve", style: colour("auto"), d: polyline(stairs) }),
        svg("circle", { class: "fill", style: colour("both"), cx, cy, r: 4.5 }),
      ];
    },
    describe: (budget) => {
      const row = sweep.findLast((row) => row.budget_bytes <= budget * MIB) ?? sweep[0];
      return [
        html("b", {}, `From ${size(row.budget_bytes)}`),
        tipTable([
          ["time (baseline = 1)", figure(row.predicted_time_ratio, 2)],
          ["blocks in 16 bits", figure(row.half_blocks)],
          ["blocks recomputed", figure(row.recomputed_blocks)],
          ["micro-batches", figure(row.micro_batches)],
        ]),
      ];
    },
  };
  return section("What each budget costs", "The fastest plan for each budget. The dot is the plan for your budget. Times are estimates.", chart(plot, "sweep"));
}

/** @type {(title: string, rows: Compared[], read: (row: Compared) => number | null, text: (value: number) => string) => Child} */
function bars(title, rows, read, text) {
  const most = Math.max(...rows.map((row) => read(row) ?? 0));
  const baseline = read(rows[0]);
  const cells = rows.flatMap((row) => {
    const value = row.error ? null : read(row);
    if (value === null) return [html("span", {}, row.mode), html("span", { class: "quiet" }, row.error), html("span")];
    const ratio = baseline && html("span", { class: "quiet" }, ` ${figure(value / baseline, 2)}\u00d7`);
    return [
      html("span", {}, row.mode),
      html("div", { class: "bar", style: `${colour(row.mode)}; width: ${(100 * value) / most}%` }),
      html("span", { class: "figure" }, text(value), ratio || null),
    ];
  });
  return html("div", {}, html("h3", {}, title), html("div", { class: "bars" }, ...cells));
}
