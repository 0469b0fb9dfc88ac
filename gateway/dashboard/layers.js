// Lays an acyclic graph out in columns, from left to right. An edge has a place of its own in each
// column that it crosses, so that it runs through no node and its label covers nothing.

/** @typedef {{column: number, top: number, height: number, before: Place[]}} Place */

const GAP = 12;

/** @param {Place} place */
export function middle(place) {
  return place.top + place.height / 2;
}

/**
 * Nodes get the even columns. An edge's first place, in an odd column, is for its label.
 * @param {{height: number}[]} nodes Each comes after all that feed it.
 * @param {{from: number, to: number, height: number}[]} edges Their ends are indexes of `nodes`.
 * @returns The place of each node, the places along each edge, and the size of the whole.
 */
export function layOut(nodes, edges) {
  /** @type {Place[][]} */
  const columns = [];
  /** @type {(column: number, height: number, before: Place[]) => Place} */
  const add = (column, height, before) => {
    const place = { column, top: 0, height, before };
    columns[column] ??= [];
    columns[column].push(place);
    return place;
  };
  /** @type {Place[]} */
  const places = [];
  /** @type {Place[][]} */
  const routes = edges.map(() => []);
  for (const [node, { height }] of nodes.entries()) {
    const inputs = [...edges.entries()].filter(([, edge]) => edge.to === node);
    const column = Math.max(0, ...inputs.map(([, edge]) => places[edge.from].column + 2));
    const ends = inputs.map(([index, edge]) => {
      let last = places[edge.from];
      while (last.column + 1 < column) {
        last = add(last.column + 1, routes[index].length === 0 ? edge.height : 0, [last]);
        routes[index].push(last);
      }
      return last;
    });
    places.push(add(column, height, ends));
  }
  const height = Math.max(0, ...columns.map(stack));
  return { places, routes, columns: columns.length, height };
}

/**
 * Puts each place of a column level with those that lead to it, as far as there is room, and returns
 * the column's height.
 * @param {Place[]} column
 */
function stack(column) {
  const wanted = (/** @type {Place} */ { before }) =>
    before.reduce((sum, place) => sum + middle(place) / before.length, 0);
  let bottom = GAP;
  for (const place of column.sort((a, b) => wanted(a) - wanted(b))) {
    place.top = Math.max(bottom, wanted(place) - place.height / 2);
    bottom = place.top + place.height + GAP;
  }
  return bottom;
}
