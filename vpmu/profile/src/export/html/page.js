// Draws the timeline and the flame graph. Names reach the page only through textContent and title.

const ROW = 18;
const NARROWEST = 1.5;
const MOST_BOXES = 6000;
const MOST_THREADS = 200;
const GREY = "#c3c9d0";

const byId = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const seconds = (microseconds) => `${(microseconds / 1e6).toFixed(3)} s`;

class Page {
  constructor(profile) {
    this.profile = profile;
    // What is selected: a stretch of time, a thread, and the labels from the root to the zoomed box.
    this.range = null;
    this.thread = null;
    this.zoom = [];
    this.isMarked = new Uint8Array(profile.labels.length);

    document.title = byId("title").textContent = profile.title;
    byId("caveats").append(...profile.caveats.map((textContent) => make("li", { textContent })));
    byId("group").disabled = profile.isOffCpu;
    this.drawTimeline();
    this.select();
    this.listen();
    performance.mark("drawn");
  }

  amount(weight) {
    return this.profile.isOffCpu ? seconds(weight) : `${weight.toLocaleString("en")} sample${weight === 1 ? "" : "s"}`;
  }

  listen() {
    byId("group").onchange = byId("inverted").onchange = () => {
      this.zoom = [];
      this.rebuild();
    };
    byId("search").oninput = () => this.search();
    byId("reset").onclick = () => this.zoomTo(this.tree.root);
    byId("clear").onclick = () => {
      this.range = this.thread = null;
      this.select();
    };
    byId("graph").onclick = ({ target }) => target.node && this.zoomTo(target.node);
    byId("graph").onpointerover = ({ target }) => {
      if (target.node) byId("details").textContent = target.title = this.describe(target.node);
    };
    byId("timeline").onpointerdown = (event) => event.target.matches("canvas") && this.drag(event);
    addEventListener("resize", () => this.drawGraph());
    addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.zoomTo(this.tree.root);
      if (event.key === "/" && event.target !== byId("search")) {
        event.preventDefault();
        byId("search").focus();
      }
    });
  }

  drawTimeline() {
    const { threads, labels, times, pathOf, weights, threadOf, stateOf, microseconds, isOffCpu } = this.profile;
    const totals = new Float64Array(threads.length);
    pathOf.forEach((path, sample) => (totals[threadOf[path]] += weights[sample]));
    const all = totals.reduce((sum, total) => sum + total, 0);
    const shown = [...threads.keys()].sort((a, b) => totals[b] - totals[a]).slice(0, MOST_THREADS);
    // A column has several samples, or else the tracks would be noise.
    const columns = isOffCpu ? 600 : Math.max(40, Math.min(600, times.length >> 3));
    const width = (microseconds + 1) / columns;
    const tracks = new Map([null, ...shown].map((thread) => [thread, new Float64Array(4 * columns)]));
    const whole = tracks.get(null);
    const trackOf = threads.map((_, thread) => tracks.get(thread));
    for (let sample = 0; sample < times.length; sample++) {
      const path = pathOf[sample];
      const track = trackOf[threadOf[path]];
      const start = times[sample];
      const end = isOffCpu ? start + weights[sample] : start;
      for (let column = Math.floor(start / width); column < columns && column * width <= end; column++) {
        const weight = isOffCpu ? Math.min(end, (column + 1) * width) - Math.max(start, column * width) : weights[sample];
        whole[4 * column + stateOf[path]] += weight;
        if (track) track[4 * column + stateOf[path]] += weight;
      }
    }

    const peakOf = (track) => {
      let peak = 0;
      for (let at = 0; at < track.length; at += 4) peak = Math.max(peak, track[at] + track[at + 1] + track[at + 2] + track[at + 3]);
      return peak;
    };
    const peak = Math.max(0, ...shown.map((thread) => peakOf(tracks.get(thread))));
    this.buttons = new Map();
    for (const [thread, track] of tracks) {
      const rest = threads.length > shown.length ? ` (the first ${shown.length} of ${threads.length} follow)` : "";
      const name = thread === null ? `All threads${rest}` : threads[thread].map((label) => labels[label].text).join(" / ");
      const total = thread === null ? all : totals[thread];
      const figure = isOffCpu ? seconds(total) : percent(total, all);
      const button = make("button", { title: name }, make("span", { textContent: name }), make("span", { textContent: figure }));
      button.onclick = () => {
        this.thread = this.thread === thread ? null : thread;
        this.select();
      };
      this.buttons.set(thread, button);
      const canvas = this.drawTrack(track, thread === null ? peakOf(track) : peak);
      byId("timeline").append(make("div", { className: "row" }, button, make("div", { className: "track" }, canvas)));
    }
    byId("axis").append(...[0, 1, 2, 3, 4].map((quarter) => make("span", { textContent: seconds((microseconds * quarter) / 4) })));
  }

  drawTrack(track, peak) {
    const scale = Math.ceil(4800 / track.length);
    const canvas = make("canvas", { width: (scale * track.length) / 4, height: 22 });
    const pen = canvas.getContext("2d");
    const tops = new Float64Array(track.length / 4).fill(canvas.height);
    this.profile.states.forEach(([, colour], state) => {
      pen.fillStyle = colour;
      tops.forEach((top, column) => {
        const height = (track[4 * column + state] * (canvas.height - 1)) / peak;
        if (height > 0) pen.fillRect(scale * column, (tops[column] = top - height), scale, height);
      });
    });
    return canvas;
  }

  // A click without a drag selects all of the time again.
  drag(down) {
    const canvas = down.target;
    const { left, width } = canvas.getBoundingClientRect();
    const timeAt = ({ clientX }) => Math.min(1, Math.max(0, (clientX - left) / width)) * this.profile.microseconds;
    canvas.setPointerCapture(down.pointerId);
    canvas.onpointermove = (event) => {
      const isDrag = Math.abs(event.clientX - down.clientX) > 2;
      this.range = isDrag ? [timeAt(down), timeAt(event)].sort((a, b) => a - b) : null;
      this.drawSelection();
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      if (event.type === "pointerup") canvas.onpointermove(event);
      canvas.onpointermove = canvas.onpointerup = canvas.onpointercancel = null;
      this.select();
    };
  }

  drawSelection() {
    const { range, thread, profile } = this;
    const timeline = byId("timeline");
    timeline.classList.toggle("selected", range !== null);
    if (range) {
      timeline.style.setProperty("--from", percent(range[0], profile.microseconds));
      timeline.style.setProperty("--width", percent(range[1] - range[0], profile.microseconds));
    }
    this.buttons.forEach((button, its) => button.setAttribute("aria-pressed", its === thread));
    byId("selection").textContent = range ? range.map(seconds).join(" to ") : "Drag to select a time, or click a thread's name";
    byId("clear").hidden = range === null && thread === null;
  }

  select() {
    const { states, labels, stateOf, isOffCpu } = this.profile;
    this.drawSelection();
    this.sums = weigh(this.profile, this.range ?? [0, Infinity], this.thread);
    this.rebuild();
    const totals = states.map(() => 0);
    this.sums.forEach((sum, path) => (totals[stateOf[path]] += sum));
    byId("legend").replaceChildren(
      ...states.flatMap(([label, colour], state) =>
        label === null || isOffCpu
          ? []
          : [make("i", { style: `background: ${colour}` }), `${labels[label].text} ${percent(totals[state], this.tree.root.weight)}`],
      ),
    );
  }

  rebuild() {
    const shape = { byState: byId("group").value === "state", isInverted: byId("inverted").checked };
    this.tree = new Tree(this.profile, this.sums, shape);
    this.search();
  }

  search() {
    const wanted = byId("search").value.trim().toLowerCase();
    this.profile.labels.forEach(({ text }, label) => (this.isMarked[label] = wanted !== "" && text.toLowerCase().includes(wanted)));
    const weight = wanted && this.tree.matching(this.isMarked);
    byId("matched").textContent = wanted && `${percent(weight, this.tree.root.weight)} match (${this.amount(weight)})`;
    this.drawGraph();
  }

  zoomTo(node) {
    this.zoom = [];
    for (; node.parent; node = node.parent) this.zoom.unshift(node.label);
    this.drawGraph();
  }

  describe(node) {
    const { text, home } = this.profile.labels[node.label] ?? { text: "all" };
    this.tree.children(node);
    const all = this.tree.root.weight;
    const own = node.own && !this.tree.isInverted ? `; self ${percent(node.own, all)}` : "";
    return `${this.amount(node.weight)}, ${percent(node.weight, all)}${own}: ${text}${home ? ` in ${home}` : ""}`;
  }

  // The same function has the same shade everywhere.
  colour(node) {
    const { labels, states, stateOf } = this.profile;
    const label = labels[node.label];
    if (!label) return GREY;
    let hash = 0;
    for (const letter of label.text.slice(-24)) hash = (31 * hash + letter.charCodeAt(0)) & 255;
    const colour = states[label.colour ?? stateOf[this.tree.order[node.from]]]?.[1] ?? GREY;
    return label.home ? `color-mix(in srgb, ${colour}, #fff ${25 + (hash >> 3)}%)` : colour;
  }

  drawGraph() {
    const graph = byId("graph");
    const zoomed = this.tree.find(this.zoom);
    const scale = graph.clientWidth / (zoomed.weight || 1);
    const boxes = [];
    let deepest = 0;
    const draw = (node, left, width, className) => {
      const text = this.profile.labels[node.label]?.text ?? `all: ${this.amount(node.weight)}`;
      const box = make("div", {
        className: this.isMarked[node.label] ? `${className} match` : className,
        textContent: width > 24 ? text : "",
        style: `left: ${left}px; top: ${ROW * node.depth}px; width: ${width}px; background: ${this.colour(node)}`,
        node,
      });
      boxes.push(box);
      deepest = Math.max(deepest, node.depth);
    };
    for (let node = zoomed.parent; node; node = node.parent) draw(node, 0, graph.clientWidth, "box above");
    // A level at a time, so that only the deepest boxes are left out past the limit.
    const queue = [[zoomed, 0]];
    for (const [node, start] of queue) {
      draw(node, start, node.weight * scale || graph.clientWidth, "box");
      let left = start;
      for (const child of this.tree.children(node)) {
        if (child.weight * scale >= NARROWEST && queue.length < MOST_BOXES) queue.push([child, left]);
        left += child.weight * scale;
      }
    }
    graph.replaceChildren(...boxes);
    graph.style.height = `${ROW * (deepest + 1)}px`;
    byId("reset").hidden = zoomed === this.tree.root;
    byId("details").textContent = zoomed.parent ? this.describe(zoomed) : "Click a box to zoom in, and press Escape to zoom out";
  }
}

readProfile(byId("data").textContent).then(
  (profile) => new Page(profile),
  (error) => (byId("title").textContent = `This page is damaged, or the browser is too old: ${error}`),
);
