// A step's memory over time, stacked by what it is for.

/** @type {[string, string, (slice: Slice) => number][]} From the bottom: a label, a colour, and its bytes. */
const STACK = [
  ["program", "program", (slice) => slice.program_bytes + slice.categories.other],
  ["batch", "batch", (slice) => slice.categories.batch],
  ["weights", "weights", (slice) => slice.categories.weights],
  ["optimizer state", "optimizer_state", (slice) => slice.categories.optimizer_state],
  ["gradients", "gradients", (slice) => slice.categories.gradients],
  ["activations", "activations", (slice) => slice.categories.activations],
  ["temporaries", "temporaries", (slice) => slice.categories.temporaries],
];

/** @type {(slice: Slice) => number} In the budget's terms. */
const held = (slice) => slice.total_bytes + slice.program_bytes;

/** @type {(slice: Slice) => number} */
const endOf = (slice) => slice.start_seconds + slice.seconds;

/** @type {(measured: boolean) => HTMLElement} */
const timelineLegend = (measured) =>
  legend([
    ...STACK.map(([label, name]) => [label, name]).reverse(),
    ...(measured ? [["predicted", "ink", "line"]] : []),
    ["budget", "budget", "dashed"],
    ["recomputed", "recomputed"],
    ["16-bit", "half"],
  ]);

/** @type {(slices: Slice[], test: (slice: Slice) => boolean) => number[][]} The stretches of time that pass. */
function stretches(slices, test) {
  /** @type {number[][]} */
  const found = [];
  slices.forEach((slice, index) => {
    if (!test(slice)) return;
    if (index > 0 && test(slices[index - 1])) found[found.length - 1][1] = endOf(slice);
    else found.push([slice.start_seconds, endOf(slice)]);
  });
  return found;
}

/** @type {(runs: Run[]) => {bytes: number, seconds: number}} Scales that hold every run. */
function extent(runs) {
  const slices = runs.flatMap((run) => run.trace?.timeline ?? []);
  const highest = slices.reduce((most, slice) => Math.max(most, held(slice), slice.predicted_bytes ?? 0), 1);
  // A far larger budget would flatten the picture.
  const budgets = runs.map((run) => run.plan.budget_bytes).filter((budget) => budget < 2 * highest);
  const seconds = slices.reduce((most, slice) => Math.max(most, endOf(slice)), 1e-9);
  return { bytes: 1.07 * Math.max(highest, ...budgets), seconds };
}

/** @type {(run: Run, trace: Trace, slice: Slice) => Child[]} */
function describeSlice(run, trace, slice) {
  const block = slice.block === null ? null : trace.blocks[slice.block];
  const layer = block && slice.layer !== null ? block.layers[slice.layer] : null;
  const work = slice.recomputed ? "recomputation" : slice.phase;
  const facts = [slice.block !== null && run.plan.blocks[slice.block].dtype, run.measured && duration(slice.seconds)];
  const rows = STACK.map(([label, name, bytes]) => [key(name), label, size(bytes(slice))]).reverse();
  return [
    html("b", {}, block ? `${work} of ${block.name}` : work),
    html("div", { class: "quiet" }, [layer && layerLabel(layer), ...facts].filter(Boolean).join(", ")),
    tipTable([
      ...rows,
      [html("b", {}, "total"), html("b", {}, size(held(slice)))],
      ...(slice.predicted_bytes === null ? [] : [["predicted", size(slice.predicted_bytes)]]),
    ]),
  ];
}

/** @type {(run: Run, trace: Trace, scales: {bytes: number, seconds: number}, height: number) => HTMLElement} */
function timeline(run, trace, scales, height) {
  const slices = trace.timeline;
  const [unit, title] = !run.measured
    ? [100 / scales.seconds, "% of the step's estimated time"]
    : scales.seconds < 1 ? [1e3, "ms"] : [1, "seconds"];

  /** @type {(frame: Frame) => Child[]} */
  const draw = (frame) => {
    /** @type {(seconds: number) => number} */
    const x = (seconds) => frame.x(seconds * unit);
    /** @type {(level: (slice: Slice) => number) => number[][]} */
    const outline = (level) =>
      slices.flatMap((slice) => [slice.start_seconds, endOf(slice)].map((at) => [x(at), frame.y(level(slice) / MIB)]));
    // Each band reaches down to the axis and is painted over by the next, so no seams show between them.
    const bands = STACK.map(([, name], index) => {
      const edge = outline((slice) => STACK.slice(0, index + 1).reduce((sum, part) => sum + part[2](slice), 0));
      const path = polyline([[frame.left, frame.bottom], ...edge, [edge[edge.length - 1][0], frame.bottom]]);
      return svg("path", { class: "fill", style: colour(name), d: `${path}Z` });
    }).reverse();
    /** @type {(name: string, row: number, test: (slice: Slice) => boolean) => SVGElement[]} */
    const lane = (name, row, test) =>
      stretches(slices, test).map(([start, end]) => {
        const box = { x: x(start), width: Math.max(1, x(end) - x(start)), y: frame.bottom + 3 + 7 * row, height: 5 };
        return svg("rect", { class: `fill ${name}`, style: colour(name), ...box });
      });
    const budget = frame.y(run.plan.budget_bytes / MIB);
    const peak = x((trace.peak.start_seconds + endOf(trace.peak)) / 2);
    const onChart = budget >= frame.top;
    const summit = frame.y(held(trace.peak) / MIB);
    const turn = slices.find((slice) => ["loss", "backward"].includes(slice.phase));
    return [
      ...bands,
      turn && svg("line", { class: "grid", x1: x(turn.start_seconds), x2: x(turn.start_seconds), y1: frame.top, y2: frame.bottom }),
      ...lane("recomputed", 0, (slice) => slice.recomputed),
      ...lane("half", 1, (slice) => slice.block !== null && run.plan.blocks[slice.block].dtype !== "f32"),
      trace.peak.predicted_bytes !== null &&
        svg("path", { class: "predicted", d: polyline(outline((slice) => slice.predicted_bytes ?? 0)) }),
      onChart && svg("line", { class: "budget", x1: frame.left, x2: frame.right, y1: budget, y2: budget }),
      svg(
        "text",
        { class: "label", style: colour("budget"), x: frame.right, y: onChart ? budget - 5 : 11, "text-anchor": "end" },
        `budget ${size(run.plan.budget_bytes)}${onChart ? "" : " \u2191"}`,
      ),
      svg("circle", { class: "fill peak", style: colour("ink"), cx: peak, cy: summit, r: 3 }),
    ];
  };
  return chart(
    {
      label: `Memory through a step in mode ${run.plan.mode}, with a peak of ${size(held(trace.peak))}`,
      x: { from: 0, to: scales.seconds * unit, title },
      y: { from: 0, to: scales.bytes / MIB, title: "MiB" },
      height,
      gutter: 15,
      draw,
      describe: (at) => {
        // The peak may be thinner than a pixel, so it catches a pointer that comes near.
        const seconds = at / unit;
        const reach = scales.seconds / 300;
        const nearPeak = trace.peak.start_seconds - reach <= seconds && seconds <= endOf(trace.peak) + reach;
        const slice = nearPeak ? trace.peak : slices.findLast((slice) => slice.start_seconds <= seconds);
        return describeSlice(run, trace, slice ?? slices[0]);
      },
    },
    "timeline",
  );
}
