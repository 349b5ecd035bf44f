// The list of the attempts that errored or were retried. The counts by cause above it are part of the page's HTML.

function showErrors(parameters) {
  const { cause } = parameters;
  const rows = report.failures.filter((failure) => !cause || failure.cause === cause);
  const missing = report.failureCount - report.failures.length;
  const title = element(
    "div",
    "heading",
    element("h2", "", cause ? `Attempts that failed with ${cause}` : "Each failed attempt"),
    cause && link(addressOf("errors"), "", "all causes", "Show all causes"),
  );
  const limit = `The page lists the latest attempts of each cause, and leaves out ${missing.toLocaleString("en")} earlier ones. ` +
    "In Python, seatrial.open_run(RUN_DIR).episodes has them all.";
  const parts = [title, tableView(rows, failureColumns, parameters, "attempt"), missing && element("p", "note", limit)];
  fill(byId("attempts"), ...(report.failureCount ? parts : []));
}

const failureColumns = [
  { key: "when", title: "Attempt", className: "name", value: (failure) => failure.round, cell: attemptCell },
  { key: "cause", title: "Cause", className: "name", startsAscending: true, value: (failure) => failure.cause, cell: causeCell },
];

function attemptCell(failure) {
  const task = addressOf("task", { name: failure.task, set: failure.part });
  const episode = report.episodes.has(failure.episode)
    ? link(addressOf("episodes", { left: failure.episode }), "", `episode ${failure.episode}`, failure.episode)
    : failure.episode;
  return element(
    "div",
    "attempt",
    link(task, "", `task of ${failure.episode}`, failure.task),
    element("small", "", report.rounds[failure.round].label),
    element("small", "", episode),
  );
}

function causeCell(failure) {
  const result = failure.wasRetried ? element("span", "pill warning", "Retried") : element("span", "pill lowered", "Errored");
  return element("div", "", element("div", "pills", result, element("b", "", failure.cause)), element("pre", "", failure.detail));
}
