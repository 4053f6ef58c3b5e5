// Joins the drawing, the panel and the search. The address after # holds the graph and the selected
// node, so links and the browser's Back button work.

const LISTED_MATCHES = 100;
const byId = (id) => document.getElementById(id);
const { graphs, tensors, metrics } = JSON.parse(byId("drawing").textContent);

// Replaces positions by the records that they stand for.
graphs.forEach((graph, index) => {
  graph.address = `#${index}`;
  graph.holder &&= graphs[graph.holder[0]].nodes[graph.holder[1]];
  graph.producers = new Map();
  for (const edge of graph.edges) {
    edge.tensor = tensors[edge.tensor];
    edge.reader = graph.nodes[edge.reader];
  }
  graph.nodes.forEach((node, position) => {
    node.graph = graph;
    node.address = `#${index}/${position}`;
    node.tensor = tensors[node.tensor];
    node.nested = node.nested?.map((at) => graphs[at]);
    node.operands = (node.operands ?? []).map(([name, at]) => [name, tensors[at]]);
    for (const result of node.results) {
      result.tensor = tensors[result.tensor];
      graph.producers.set(result.tensor, node);
    }
  });
});

const view = new GraphCanvas(byId("graph"), byId("overview"), metrics, {
  onClick: (node) => {
    if (node?.kind === "connector") go(view.graph.producers.get(node.tensor));
    else go(node ?? view.graph, { reveal: false });
  },
  onDoubleClick: (node) => {
    if (node?.nested?.length) go(node.nested.find((inner) => inner.operations) ?? node.nested[0]);
  },
});
let matches = [];
let editing = false; // whether the left and right arrows belong to the search box

function go(target, options) {
  if (target.address !== location.hash) history.pushState(null, "", target.address);
  followAddress(options);
}

function followAddress({ reveal = true } = {}) {
  const address = location.hash || graphs[0].address;
  const graph = graphs.find((each) => each.address === address.split("/")[0]) ?? graphs[0];
  const node = graph.nodes.find((each) => each.address === address);
  const known = node || graph.address === address;
  byId("problem").textContent = known ? "" : `This page has nothing at ${address}.`;
  byId("path").replaceChildren(...path(graph));
  byId("siblings").replaceChildren(...siblings(graph));
  byId("legend").replaceChildren(...legend(graph));
  byId("details").replaceChildren(...(node ? details(node) : []));
  byId("details").scrollTop = 0;
  if (graph !== view.graph) view.open(graph);
  view.selected = node;
  if (node && reveal) view.reveal(node);
  listMatches();
}

// A tensor is found at the node that makes it, and a constant at those that read it.
function searchedText(node) {
  const constants = node.operands.map(([, t]) => t).filter((t) => !node.graph.producers.has(t));
  const own = [...node.results.map((result) => result.tensor), ...constants];
  const words = own.flatMap((t) => [t.label, t.type, t.scale, t.layout, ...t.names]);
  const attributes = (node.attributes ?? []).map(([key, value]) => `${key}=${value}`);
  const around = node.graph.holder ? [node.graph] : [];
  const titles = [...around, ...(node.nested ?? [])].map((graph) => graph.title);
  return [node.lines[0], node.origin, ...words, ...attributes, ...titles, ""].join("\n").toLowerCase();
}

// A node must have every word. Those with a name that is the whole query come first.
function search() {
  const query = byId("search").value.trim().toLowerCase();
  const words = query.split(/\s+/);
  const nodes = query ? graphs.flatMap((graph) => graph.nodes) : [];
  const found = nodes.filter((node) => {
    node.text ??= `\n${searchedText(node)}`;
    return node.kind !== "connector" && words.every((word) => node.text.includes(word));
  });
  const exact = ({ text }) => text.includes(`\n${query}\n`) || text.includes(` ${query}\n`);
  matches = found.sort((a, b) => exact(b) - exact(a));
  view.matches = new Set(matches);
  listMatches();
}

// Other keys move the drawing, wherever the focus is.
function isForPanel({ key, target }) {
  if (target !== byId("search")) return key.startsWith("Page") && target.closest("aside");
  return key.length === 1 || (editing && ["ArrowLeft", "ArrowRight"].includes(key));
}

// Lists the page of matches that holds the selected one.
function listMatches() {
  const current = matches.indexOf(view.selected);
  const first = Math.max(current, 0) - (Math.max(current, 0) % LISTED_MATCHES);
  const items = matches.slice(first, first + LISTED_MATCHES).map(match);
  byId("matches").replaceChildren(...items);
  items[current - first]?.firstChild.setAttribute("aria-current", "true");
  items[Math.max(current - first, 0)]?.scrollIntoView({ block: "nearest" });
  const count = current < 0 ? `${matches.length} found` : `${current + 1} of ${matches.length}`;
  const hint = matches.length ? ". Enter goes to the next." : "";
  byId("count").textContent = byId("search").value.trim() && count + hint;
  view.repaint();
}

byId("search").oninput = () => {
  editing = true;
  search();
};
byId("search").onfocus = byId("search").onclick = () => (editing = true);
byId("search").onkeydown = (event) => {
  if (event.key !== "Enter" || !matches.length) return;
  editing = false;
  const current = matches.indexOf(view.selected);
  go(matches.at(event.shiftKey ? Math.max(current, 0) - 1 : (current + 1) % matches.length));
};
byId("zoom-in").onclick = () => view.zoomBy(1.4);
byId("zoom-out").onclick = () => view.zoomBy(1 / 1.4);
byId("fit").onclick = () => view.fit();
addEventListener("keydown", (event) => {
  if (!isForPanel(event)) view.press(event);
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
  byId("search").select();
});
addEventListener("popstate", () => followAddress());
followAddress();
byId("graph").focus({ focusVisible: false });
