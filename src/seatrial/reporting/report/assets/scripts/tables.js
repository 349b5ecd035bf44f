// A table whose order and page are in the address, as `sort`, `order` and `page`.
//
// A column has a `title` and `cell(row)`. To be sortable it also has a `key` and `value(row)`. `className` is optional.

const ROWS_PER_PAGE = 50;
const collator = new Intl.Collator("en", { numeric: true });

function tableView(rows, columns, parameters, noun) {
  const sorted = sortedRows(rows, columns, parameters);
  const lastPage = Math.max(1, Math.ceil(rows.length / ROWS_PER_PAGE));
  const page = Math.max(1, Math.min(lastPage, Number.parseInt(parameters.page) || 1));
  const start = (page - 1) * ROWS_PER_PAGE;
  const shown = sorted.slice(start, start + ROWS_PER_PAGE);
  const head = element("tr", "", ...columns.map((column) => headerCell(column, parameters)));
  const body = shown.map((row) => element("tr", "", ...columns.map((each) => element("td", each.className, each.cell(row)))));
  const table = element("table", "", element("thead", "", head), element("tbody", "", ...body));
  const range = `${(start + 1).toLocaleString("en")} to ${(start + shown.length).toLocaleString("en")} of `;
  const count = element("p", "row-count", lastPage > 1 && range, counted(rows.length, noun));
  count.setAttribute("role", "status");
  return element("div", "card listing", count, rows.length && element("div", "sideways", table), pager(page, lastPage));
}

function pager(page, lastPage) {
  if (lastPage === 1) return null;
  const turn = (target, title) => {
    const made = link(addressWith({ page: target > 1 && target }), "chip", title, title);
    made.dataset.reveals = ".listing";
    return made;
  };
  const position = element("span", "", `Page ${page} of ${lastPage}`);
  return element("div", "pager", page > 1 && turn(page - 1, "Previous"), position, page < lastPage && turn(page + 1, "Next"));
}

// Rows without a value come last in either order.
function sortedRows(rows, columns, parameters) {
  const column = columns.find((each) => each.key && each.key === parameters.sort);
  if (!column) return rows;
  const direction = parameters.order === "up" ? 1 : -1;
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  const having = rows.filter((row) => column.value(row) !== undefined);
  having.sort((a, b) => direction * compare(column.value(a), column.value(b)));
  return having.concat(rows.filter((row) => column.value(row) === undefined));
}

function headerCell(column, parameters) {
  if (!column.key) return element("th", column.className, column.title);
  const isSorted = parameters.sort === column.key;
  const isAscending = parameters.order === "up";
  const nextIsAscending = isSorted ? !isAscending : column.startsAscending;
  const address = addressWith({ sort: column.key, order: nextIsAscending ? "up" : "down", page: "" });
  const cell = element("th", column.className, link(address, "", `sort ${column.key}`, column.title));
  if (isSorted) cell.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  return cell;
}

function chip(address, focusKey, title, count, isCurrent) {
  return markCurrent(link(address, "chip", focusKey, title, element("span", "", count.toLocaleString("en"))), isCurrent);
}
