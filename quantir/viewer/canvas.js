// Paints one graph and its overview, and pans and zooms. Only what is in view is painted.

const FONT = '12px ui-monospace, Menlo, "DejaVu Sans Mono", monospace';
const MARGIN = 40;
const SMALLEST_TEXT_ZOOM = 0.35;
const READABLE_ZOOM = 0.6;
const LARGEST_ZOOM = 3;

class GraphCanvas {
  graph = null;
  selected = null;
  matches = new Set();
  // The point of the graph that is in the middle of the canvas, and the pixels per unit.
  x = 0;
  y = 0;
  zoom = 1;

  constructor(canvas, overview, metrics, { onClick, onDoubleClick }) {
    Object.assign(this, { canvas, overview, metrics });
    this.#listenToPointer(onClick, onDoubleClick);
    new ResizeObserver(() => this.repaint()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.repaint());
  }

  // Shows a small graph whole, and a large one from its top.
  open(graph) {
    this.graph = graph;
    this.bounds = boundsOf(graph);
    this.fit();
    if (this.zoom < READABLE_ZOOM) {
      this.reveal(graph.nodes.find(({ frame }) => frame[1] === 0));
      this.#pan(0, this.canvas.clientHeight / 2 - 1.5 * MARGIN);
    }
  }

  fit() {
    const { left, right, top, bottom } = this.bounds;
    this.zoom = this.#fittingZoom();
    this.moveTo((left + right) / 2, (top + bottom) / 2);
  }

  // Brings a node into view at a size that can be read, unless it is so already.
  reveal({ frame: [left, top, width, height] }) {
    const view = this.#view();
    const across = left >= view.left && left + width <= view.right;
    const down = top >= view.top && top + height + MARGIN <= view.bottom;
    if (across && down && this.zoom >= READABLE_ZOOM) return;
    this.zoom = Math.max(this.zoom, 0.9);
    // As near to the middle of the graph as leaves the node well in view.
    const slack = Math.max(this.canvas.clientWidth / 2 / this.zoom - width / 2 - 2 * MARGIN, 0);
    const middle = left + width / 2;
    this.moveTo(clamp(0, middle - slack, middle + slack), top + height / 2);
  }

  moveTo(x, y) {
    const { left, right, top, bottom } = this.bounds;
    this.x = clamp(x, left, right);
    this.y = clamp(y, top, bottom);
    this.repaint();
  }

  zoomBy(factor, [x, y] = [this.x, this.y]) {
    const before = this.zoom;
    this.zoom = clamp(before * factor, Math.min(this.#fittingZoom(), 0.25), LARGEST_ZOOM);
    const kept = before / this.zoom;
    this.moveTo(x + (this.x - x) * kept, y + (this.y - y) * kept);
  }

  press(event) {
    const actions = {
      ArrowLeft: () => this.#pan(-80, 0),
      ArrowRight: () => this.#pan(80, 0),
      ArrowUp: () => this.#pan(0, -80),
      ArrowDown: () => this.#pan(0, 80),
      PageUp: () => this.#pan(0, MARGIN - this.canvas.clientHeight),
      PageDown: () => this.#pan(0, this.canvas.clientHeight - MARGIN),
      "+": () => this.zoomBy(1.4),
      "=": () => this.zoomBy(1.4),
      "-": () => this.zoomBy(1 / 1.4),
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }

  repaint() {
    cancelAnimationFrame(this.request);
    this.request = requestAnimationFrame(() => {
      const style = getComputedStyle(this.canvas);
      const known = {};
      this.colour = (name) => (known[name] ??= style.getPropertyValue(`--${name}`));
      this.#paintGraph();
      this.#paintOverview();
    });
  }

  #fittingZoom() {
    const { left, right, top, bottom } = this.bounds;
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(clientWidth / (right - left), clientHeight / (bottom - top), 1);
  }

  #view() {
    const across = this.canvas.clientWidth / 2 / this.zoom;
    const down = this.canvas.clientHeight / 2 / this.zoom;
    const { x, y } = this;
    return { left: x - across, right: x + across, top: y - down, bottom: y + down };
  }

  #pan(right, down) {
    this.moveTo(this.x + right / this.zoom, this.y + down / this.zoom);
  }

  #pointOf(event) {
    const { left, top } = this.#view();
    return [left + event.offsetX / this.zoom, top + event.offsetY / this.zoom];
  }

  #nodeAt(event) {
    const [x, y] = this.#pointOf(event);
    const holds = ({ frame: [left, top, width, height] }) =>
      x >= left && x <= left + width && y >= top && y <= top + height;
    return this.graph.nodes.find((node) => holds(node) || node.results.some(holds));
  }

  #listenToPointer(onClick, onDoubleClick) {
    const { canvas, overview } = this;
    let last, travelled;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      [last, travelled] = [event, 0];
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId) && event.pointerId === last.pointerId) {
        const [right, down] = [last.x - event.x, last.y - event.y];
        [last, travelled] = [event, travelled + Math.hypot(right, down)];
        this.#pan(right, down);
      } else {
        canvas.style.cursor = this.#nodeAt(event) ? "pointer" : "";
      }
    };
    canvas.onclick = (event) => travelled < 5 && onClick(this.#nodeAt(event));
    canvas.ondblclick = (event) => onDoubleClick(this.#nodeAt(event));
    canvas.onwheel = (event) => {
      event.preventDefault();
      if (event.ctrlKey || event.metaKey) {
        this.zoomBy(Math.exp(-clamp(event.deltaY, -25, 25) / 100), this.#pointOf(event));
      } else {
        this.#pan(event.deltaX, event.deltaY);
      }
    };
    overview.onpointerdown = overview.onpointermove = (event) => {
      if (!event.buttons) return;
      overview.setPointerCapture(event.pointerId);
      const { top, bottom } = this.bounds;
      this.moveTo(0, top + ((bottom - top) * event.offsetY) / overview.clientHeight);
    };
  }

  #paintGraph() {
    const pen = cleared(this.canvas);
    const { left, right, top, bottom } = this.#view();
    pen.scale(this.zoom, this.zoom);
    pen.translate(-left, -top);
    pen.textAlign = "center";
    pen.textBaseline = "middle";
    const lit = ({ reader, tensor }) =>
      reader === this.selected || this.selected?.results.some((each) => each.tensor === tensor);
    const visible = ({ frame: [x, y, width, height] }) =>
      x < right && x + width > left && y < bottom && y + height > top;
    const edges = this.graph.edges.filter(
      ({ points }) => points[0][1] < bottom && points.at(-1)[1] > top,
    );
    for (const edge of edges) this.#paintEdge(pen, edge, edge.kind, 1.2);
    for (const edge of edges) if (lit(edge)) this.#paintEdge(pen, edge, "selected", 2.2);
    for (const node of this.graph.nodes) {
      if ([node, ...node.results].some(visible)) this.#paintNode(pen, node);
    }
  }

  #paintEdge(pen, { points }, colour, width) {
    pen.strokeStyle = pen.fillStyle = this.colour(colour);
    pen.lineWidth = Math.max(width, 0.5 / this.zoom);
    pen.beginPath();
    let [x, y] = points[0];
    pen.moveTo(x, y);
    for (const point of points.slice(1)) {
      const [nextX, nextY] = [point[0], point[1] - (point === points.at(-1) ? 6 : 0)];
      pen.bezierCurveTo(x, (y + nextY) / 2, nextX, (y + nextY) / 2, nextX, nextY);
      [x, y] = [nextX, nextY];
    }
    pen.stroke();
    if (this.zoom < SMALLEST_TEXT_ZOOM) return;
    pen.beginPath();
    pen.moveTo(x, y + 6);
    pen.lineTo(x - 3.5, y - 1);
    pen.lineTo(x + 3.5, y - 1);
    pen.fill();
  }

  #paintNode(pen, node) {
    const [left, top, width, height] = node.frame;
    const outline = (grown) => {
      pen.beginPath();
      const radius = node.kind === "terminal" ? height : 4;
      pen.roundRect(left - grown, top - grown, width + 2 * grown, height + 2 * grown, radius);
    };
    if (this.matches.has(node)) {
      pen.fillStyle = this.colour("match");
      outline(Math.max(6, 2 / this.zoom));
      pen.fill();
    }
    const selected = node === this.selected;
    pen.fillStyle = this.colour(node.kind);
    if (this.zoom < SMALLEST_TEXT_ZOOM) {
      if (selected) pen.fillStyle = this.colour("selected");
      const foot = Math.max(top + height, ...node.results.map(({ frame }) => frame[1] + frame[3]));
      pen.fillRect(left, top, width, foot - top); // with the labels' room, so that edges join it
      return;
    }
    outline(0);
    pen.fillStyle = this.colour("paper");
    pen.fill();
    pen.fillStyle = `${this.colour(node.kind)}2c`;
    pen.fill();
    pen.strokeStyle = this.colour(selected ? "selected" : node.kind);
    pen.lineWidth = selected ? 3 : 1.2;
    pen.setLineDash(node.kind === "connector" ? [3, 3] : []);
    pen.stroke();
    pen.setLineDash([]);
    if (node.kind === "nested") {
      outline(3);
      pen.stroke();
    }
    this.#paintLines(pen, node, (number) => (number ? ["", "faint"] : ["bold", "text"]));
    for (const label of node.results) {
      const middle = label.frame[0] + label.frame[2] / 2;
      pen.beginPath();
      pen.moveTo(middle, top + height);
      pen.lineTo(middle, label.frame[1] + 1);
      pen.stroke();
      const { scale, layout } = label.tensor;
      const typeLines = label.lines.length - Boolean(scale) - Boolean(layout);
      this.#paintLines(pen, label, (number) => ["", number < typeLines ? "text" : "integer"]);
    }
  }

  #paintLines(pen, { lines, frame: [left, top, width] }, styleOf) {
    const { line, padding } = this.metrics;
    lines.forEach((text, number) => {
      const [weight, colour] = styleOf(number);
      pen.font = `${weight} ${FONT}`;
      pen.fillStyle = this.colour(colour);
      const y = top + padding / 2 + (number + 0.55) * line;
      pen.fillText(text, left + width / 2, y, width - padding);
    });
  }

  // Each line of the strip is shared among the kinds of the nodes at that height.
  #paintOverview() {
    const pen = cleared(this.overview);
    const { clientWidth: width, clientHeight: height } = this.overview;
    const scale = height / (this.bounds.bottom - this.bounds.top);
    const at = (y) => Math.floor((y - this.bounds.top) * scale);
    const lines = Array.from({ length: height + 1 }, () => ({}));
    for (const { kind, frame } of this.graph.nodes) {
      if (kind === "connector") continue;
      for (const line of lines.slice(at(frame[1]), at(frame[1] + frame[3] + MARGIN) + 1)) {
        line[kind] = (line[kind] ?? 0) + 1;
      }
    }
    lines.forEach((counts, y) => {
      const share = (width - 12) / Object.values(counts).reduce((a, b) => a + b, 0);
      let x = 3;
      for (const [kind, count] of Object.entries(counts).sort()) {
        pen.fillStyle = this.colour(kind);
        pen.fillRect(x, y, count * share, 1);
        x += count * share;
      }
    });
    pen.fillStyle = pen.strokeStyle = this.colour("selected");
    for (const node of this.graph.nodes) {
      if (this.matches.has(node)) pen.fillRect(width - 7, at(node.frame[1]) - 1, 7, 3);
    }
    const { top, bottom } = this.#view();
    pen.strokeStyle = this.colour("text");
    pen.lineWidth = 2;
    pen.strokeRect(1, at(top), width - 2, Math.max(at(bottom) - at(top), 4));
  }
}

function clamp(value, least, most) {
  return Math.min(Math.max(value, least), most);
}

// Gives the context of an emptied canvas, whose unit is the CSS pixel.
function cleared(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

function boundsOf(graph) {
  const x = graph.nodes[0]?.frame[0] ?? 0;
  const bounds = { left: x, right: x, top: -MARGIN, bottom: MARGIN };
  for (const { frame } of graph.nodes.flatMap((node) => [node, ...node.results])) {
    bounds.left = Math.min(bounds.left, frame[0] - MARGIN);
    bounds.right = Math.max(bounds.right, frame[0] + frame[2] + MARGIN);
    bounds.bottom = Math.max(bounds.bottom, frame[1] + frame[3] + MARGIN);
  }
  return bounds;
}
