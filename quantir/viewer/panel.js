// The text around the drawing. It is all made of text nodes, so that no name is read as markup.

const KINDS = {
  integer: "integer",
  float: "float",
  conversion: "conversion",
  index: "shapes, indices and masks",
  nested: "holds a graph",
};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

function coloured(kind, made) {
  made.style.setProperty("--kind", `var(--${kind})`);
  return made;
}

function link(target, ...children) {
  const onclick = (event) => {
    event.preventDefault();
    go(target);
  };
  return element("a", { href: target.address, onclick }, ...children);
}

function note(text) {
  return text && element("small", {}, text);
}

function legend(graph) {
  return Object.entries(KINDS).flatMap(([kind, meaning]) => {
    const count = graph.nodes.filter((node) => node.kind === kind).length;
    return count ? coloured(kind, element("li", {}, `${meaning} ${count}`)) : [];
  });
}

// From the outermost graph to this one. Each link leads to the node that holds the next graph.
function path(graph, inner) {
  const title = graph.holder ? `${caption(graph.holder)} ${graph.title}` : graph.title || "graph";
  const step = inner ? link(inner.holder, title) : element("span", {}, title);
  return graph.holder ? [...path(graph.holder.graph, graph), step] : [step];
}

// The other branch of an If.
function siblings(graph) {
  const others = graph.holder?.nested.filter((other) => other !== graph) ?? [];
  return others.map((other) => link(other, `Go to ${other.title}`));
}

// What makes an input of a nested graph: a node further out, or else the one that holds the graph.
function maker({ holder }, tensor) {
  return holder.graph.producers.get(tensor) ?? holder;
}

function caption(node) {
  const [result] = node.results;
  return [node.lines[0], result?.tensor.label].filter(Boolean).join(" ");
}

function match(node) {
  const place = node.graph.holder ? `, in ${caption(node.graph.holder)}` : "";
  const entry = link(node, caption(node) + place, note(node.origin));
  return coloured(node.kind, element("li", {}, entry));
}

function section(title, rows) {
  const entries = rows.map(([term, ...description]) =>
    element("div", {}, element("dt", {}, term), element("dd", {}, ...description)),
  );
  return rows.length ? [element("h3", {}, title), element("dl", {}, ...entries)] : [];
}

// Each number beside its index. A last entry that starts with … counts those left out.
function numbered(title, numbers) {
  if (!numbers) return "";
  const entries = numbers.split(", ");
  const lines = entries.map((entry, index) =>
    entry.startsWith("…") ? entry : `${String(index).padStart(4)}  ${entry}`,
  );
  const count = entries.at(-1).startsWith("…") ? `first ${entries.length - 1}` : entries.length;
  const summary = element("summary", {}, `${count} ${title}`);
  return element("details", {}, summary, element("pre", {}, lines.join("\n")));
}

function describe(tensor, producer) {
  const { label, type, names, scale, zero_point, layout } = tensor;
  return [
    producer ? link(producer, label) : label,
    /^[%$]/.test(label) && ` ${type}`,
    note(scale && `scale ${scale}, zero point ${zero_point}${layout && `, along ${layout}`}`),
    ...names.map((name) => note(`ONNX tensor ${name}`)),
    numbered("scales", tensor.scales),
    numbered("zero points", tensor.zero_points),
    numbered("elements", tensor.elements),
  ];
}

// An input or an output of a nested graph leads out of it.
function waysOut({ kind, graph, results: [input] }) {
  if (kind !== "terminal" || !graph.holder) return [];
  const outer = input ? maker(graph, input.tensor) : graph.holder;
  return section(input ? "Comes from" : "Goes to", [["", link(outer, caption(outer))]]);
}

function details(node) {
  const { graph, operands, results, attributes = [], nested = [] } = node;
  const readers = graph.nodes.flatMap((reader) =>
    reader.operands
      .filter(([, tensor]) => results.some((result) => result.tensor === tensor))
      .map(([name, { label }]) => ["", link(reader, caption(reader)), ` as ${name}=${label}`]),
  );
  return [
    element("h2", {}, node.lines[0]),
    element("p", {}, node.origin && `ONNX node: ${node.origin}`),
    ...section(
      "Graphs",
      nested.map((inner) => ["", link(inner, inner.title), `, ${inner.operations} operations`]),
    ),
    ...section(
      "Results",
      results.map(({ tensor }) => ["", ...describe(tensor)]),
    ),
    ...section(
      "Operands",
      operands.map(([name, tensor]) => [name, ...describe(tensor, graph.producers.get(tensor))]),
    ),
    ...waysOut(node),
    ...section("Attributes", attributes),
    ...section("Read by", readers),
  ];
}
