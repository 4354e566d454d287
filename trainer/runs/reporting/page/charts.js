// The charts, which BokehJS draws, with their key and with the values at the step that is pointed at.

// The dash and the mark of each evaluated split, and that mark as a character for the key.
const SPLIT_STYLES = [
  { dash: [6, 4], marker: "circle", sign: "●" },
  { dash: [2, 3], marker: "triangle", sign: "▲" },
  { dash: [8, 3, 2, 3], marker: "square", sign: "■" },
  { dash: [12, 4], marker: "diamond", sign: "◆" },
  { dash: [3, 7], marker: "inverted_triangle", sign: "▼" },
];
const MARK_SIZE = 7;
const GREY = "#888888"; // which reads on a light page and on a dark one
const hasOneRun = data.runs.length === 1;
// With one run, or one set of seeds, the colours are free to tell the splits apart.
const hasOneJob = hasOneRun || data.runs.every((run) => run.seeds === 0);
const visible = new Set(); // the ids of the key's entries that are ticked

// A series is a run's line or the band of some seeds, on one split.
const ownerOf = (series) => data.seeds[series.seeds] ?? data.runs[series.run];
const splitId = (split) => `split-${data.splits.indexOf(split)}`;
const ownerId = (series) => ("seeds" in series ? `seeds-${series.seeds}` : `run-${series.run}`);
const isDrawn = (series) => visible.has(ownerId(series)) && visible.has(splitId(series.split));
// A seed's own line is hidden at first, unless a branch starts on it. Its value can be read beside the band's.
const isRead = (series) => isDrawn(series) || isDrawn({ seeds: ownerOf(series).seeds, split: series.split });
const colourOf = (series) =>
  hasOneRun || (hasOneJob && series.low) ? colourOfSplit(series.split) : ownerOf(series).colour;

function colourOfSplit(split) {
  const place = data.splits.indexOf(split);
  const taken = place && !hasOneRun ? data.runs.length : 0; // by the seeds' own lines
  return data.colours[(place + taken) % data.colours.length];
}

function styleOf(split) {
  const place = data.splits.filter((each) => each !== "train").indexOf(split);
  return place < 0 ? { dash: [], sign: "—" } : SPLIT_STYLES[place % SPLIT_STYLES.length];
}

function swatch(colour) {
  const made = element("span", "swatch");
  made.style.background = colour;
  return made;
}

function addToKey(id, isOnAtFirst, ...label) {
  const box = Object.assign(element("input", ""), { type: "checkbox", autocomplete: "off" });
  box.onchange = address.bindSwitch("lines", id, (isFlipped) => {
    box.checked = isOnAtFirst !== isFlipped;
    visible[box.checked ? "add" : "delete"](id);
  });
  byId("key").append(element("label", "", box, ...label));
}

function drawKey() {
  data.seeds.forEach(({ name, colour }, place) => addToKey(`seeds-${place}`, true, swatch(colour), name));
  if (hasOneRun) visible.add("run-0");
  else
    data.runs.forEach(({ name, colour, seeds, isParent }, place) =>
      addToKey(`run-${place}`, seeds === null || isParent, swatch(colour), name),
    );
  for (const split of data.splits) {
    const sign = element("b", "", `${styleOf(split).sign} `);
    if (hasOneJob) sign.style.color = colourOfSplit(split);
    addToKey(splitId(split), true, sign, split);
  }
}

// Returns the ends of an axis for some values. Where those are all the same, it spans from 0 to 1 or beyond.
function rangeOf(values) {
  let [low, high] = values.reduce(([a, b], each) => [Math.min(a, each), Math.max(b, each)], [Infinity, -Infinity]);
  if (low === high) [low, high] = low < 0 ? [2 * low, 0] : [0, low > 1 ? 2 * low : 1];
  const margin = (high - low) / 20;
  return { start: low - margin, end: high + margin };
}

class Chart {
  constructor(box, { lines, bands, source = "" }) {
    Object.assign(this, { box, source, series: [...bands, ...lines], reading: null });
    this.cursor = element("div", "cursor");
    this.readout = Object.assign(element("div", "readout"), { ariaLive: "polite" });
  }

  async draw() {
    const plot = Bokeh.Plotting.figure({
      sizing_mode: "stretch_both",
      x_range: [0, 1],
      y_range: [0, 1],
      tools: [],
      toolbar_location: null,
      context_menu: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
    });
    const plain = { axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null };
    for (const axis of [...plot.xaxes, ...plot.yaxes]) axis.setv({ ...plain, major_label_text_color: GREY });
    for (const grid of plot.grids)
      grid.setv({ grid_line_color: GREY, grid_line_alpha: 0.2, visible: grid.dimension === 1 });
    plot.xaxes[0].ticker.setv({ min_interval: 1, desired_num_ticks: 5 });
    plot.yaxes[0].ticker.desired_num_ticks = 5;
    const glyphs = this.series.map((series) => addSeries(plot, series));
    for (const location of distinct(data.runs.map((run) => run.branchesAt).filter(Boolean))) {
      plot.add_layout(new Bokeh.Span({ location, dimension: "height", line_color: GREY, line_dash: "dotted" }));
    }
    address.watch(["lines"], () => {
      this.series.forEach((series, place) => glyphs[place].forEach((each) => (each.visible = isDrawn(series))));
      fit(plot, this.series.filter(isDrawn));
    });
    this.view = await Bokeh.Plotting.show(plot, this.box);
    await this.view.ready;
    this.listen();
    this.box.classList.add("drawn");
  }

  listen() {
    const { box } = this;
    const point = ({ clientX, clientY }) => {
      const [{ left, top }, { x_scale, y_scale }] = [box.getBoundingClientRect(), this.view.frame];
      const [x, y] = [clientX - left, clientY - top];
      // In a long run several steps share a pixel, so the mark of an evaluation draws the pointer to its own.
      const distance = ([step, value]) => Math.hypot(x_scale.compute(step) - x, y_scale.compute(value) - y);
      const mark = cheapest(this.marks, distance);
      this.read(...(mark && distance(mark) < MARK_SIZE ? mark : [x_scale.invert(x), y_scale.invert(y)]));
    };
    // A finger cannot hover, so its first tap reads a step and only a second one opens it.
    let tapped;
    box.onpointermove = point;
    box.onpointerleave = (event) => event.pointerType === "touch" || this.clear();
    box.onblur = () => this.clear();
    box.onclick = (event) => {
      point(event);
      if (event.pointerType !== "touch" || tapped === this.reading?.step) this.open();
      tapped = this.reading?.step;
    };
    box.onkeydown = (event) => this.press(event);
  }

  get steps() {
    return distinct(this.series.filter(isDrawn).flatMap((series) => series.steps)).sort((a, b) => a - b);
  }

  get marks() {
    const evaluated = this.series.filter((series) => isDrawn(series) && series.split !== "train");
    return evaluated.flatMap(({ steps, values }) => steps.map((step, at) => [step, values[at]]));
  }

  // Shows each series' value at the step nearest to `x`, and chooses the run whose value is nearest to `y`.
  read(x, y = 0) {
    const step = cheapest(this.steps, (each) => Math.abs(each - x));
    const rows = this.series
      .filter((series) => isRead(series) && series.steps.includes(step))
      .map((series) => ({ series, at: series.steps.indexOf(step) }));
    const runs = rows.filter(({ series }) => "run" in series);
    this.show({ step, rows, runs, chosen: cheapest(runs, ({ series, at }) => Math.abs(series.values[at] - y)) });
  }

  show(reading) {
    if (!reading.chosen) return this.clear();
    const { step, rows, chosen } = (this.reading = reading);
    const { x_scale, bbox } = this.view.frame;
    Object.assign(this.cursor.style, {
      left: `${x_scale.compute(step)}px`,
      top: `${bbox.top}px`,
      height: `${bbox.height}px`,
    });
    const drawn = rows.map((row) => drawReading(row, row === chosen && rows.length > 1));
    this.readout.replaceChildren(element("b", "", `step ${step}`), ...drawn);
    this.box.append(this.cursor, this.readout);
    this.readout.classList.toggle(
      "above",
      this.box.getBoundingClientRect().bottom + this.readout.offsetHeight > innerHeight,
    );
  }

  clear() {
    this.reading = null;
    this.cursor.remove();
    this.readout.remove();
  }

  open() {
    if (!this.reading) return;
    const [{ step }, { run, split }] = [this.reading, this.reading.chosen.series];
    if (!data.runs[run].groups.some((group) => group.split === split)) return; // such as SFT's training
    this.clear();
    openRollouts({ run, split, source: this.source, step });
  }

  // Left and Right move by a step, Up and Down choose a line, and Enter opens its rollouts.
  press(event) {
    if (event.altKey || event.metaKey) return; // with an arrow, these are the browser's Back and Forward
    const { steps, reading } = this;
    const move = (by) => this.read(reading ? (steps[steps.indexOf(reading.step) + by] ?? reading.step) : steps.at(-1));
    const choose = (by) => {
      if (!reading) return move(0);
      const { runs, chosen } = reading;
      this.show({ ...reading, chosen: runs.at((runs.indexOf(chosen) + by) % runs.length) });
    };
    const action = {
      ArrowLeft: () => move(-1),
      ArrowRight: () => move(1),
      ArrowUp: () => choose(-1),
      ArrowDown: () => choose(1),
      Home: () => this.read(steps[0]),
      End: () => this.read(steps.at(-1)),
      Enter: () => this.open(),
      Escape: () => this.clear(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

// Adds a series to a plot, and returns its renderers.
function addSeries(plot, series) {
  const { steps, values, low, high, start } = series;
  const [color, { dash, marker }] = [colourOf(series), styleOf(series.split)];
  const [x, y] = start
    ? [
        [start[0], ...steps],
        [start[1], ...values],
      ]
    : [steps, values];
  const added = low ? [plot.varea({ x, y1: low, y2: high, fill_color: color, fill_alpha: 0.2 })] : [];
  added.push(plot.line({ x, y, line_color: color, line_dash: { value: dash }, line_width: 1.5 }));
  // A line of one point would not show.
  if (marker || x.length === 1)
    added.push(plot.scatter({ x: steps, y: values, color, marker: marker ?? "dash", size: MARK_SIZE }));
  return added;
}

// Sets a plot's axes to span some series.
function fit(plot, drawn) {
  if (!drawn.length) return;
  const withStart = (series, place, values) => (series.start ? [series.start[place], ...values] : values);
  plot.x_range.setv(rangeOf(drawn.flatMap((series) => withStart(series, 0, series.steps))));
  plot.y_range.setv(
    rangeOf(drawn.flatMap((series) => withStart(series, 1, series.low?.concat(series.high) ?? series.values))),
  );
}

function drawReading({ series, at }, isChosen) {
  const isMean = series.split === "train" && data.window > 1;
  const isPartial = series.counts && series.counts[at] < data.runs.filter((run) => run.seeds === series.seeds).length;
  const owner = (isPartial ? `${series.counts[at]} of the ` : "") + ownerOf(series).name;
  const name = [!hasOneRun && owner, series.split, isMean && `mean of up to ${data.window} steps`];
  const spread = series.low ? ` (${figure(series.low[at])} to ${figure(series.high[at])})` : "";
  const label = element("span", "", swatch(colourOf(series)), name.filter(Boolean).join(", "));
  return element("div", isChosen ? "chosen" : "", label, element("b", "", figure(series.values[at]) + spread));
}

// A page may have dozens of charts, so each is drawn only once it comes into view.
function drawChartsInView() {
  const charts = new Map(
    [...document.querySelectorAll(".plot")].map((box, place) => [box, new Chart(box, data.charts[place])]),
  );
  const observer = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((each) => each.isIntersecting)) {
      observer.unobserve(target);
      charts.get(target).draw();
    }
  });
  for (const box of charts.keys()) observer.observe(box);
}

if (byId("curves")) {
  Bokeh.logger.set_level("warn");
  drawKey();
  drawChartsInView();
}
