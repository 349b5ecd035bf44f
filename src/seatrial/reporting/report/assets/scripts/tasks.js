// The table of tasks, and the view of one task.

const PARTS = { "held-out": "Held out", training: "Training" };
const PILL_TONES = {
  "newly-passing": "raised",
  "newly-failing": "lowered",
  "never-rewarded": "idle",
  "set-aside": "lowered",
  flagged: "warning",
  errors: "warning",
  aided: "warning",
};
const filterTitles = new Map(report.filters);
const hasBothParts = new Set(report.tasks.map((task) => task.part)).size > 1;

const taskAddress = (task) => addressOf("task", { name: task.name, set: task.part });
const passRate = (task) => (task.graded ? task.passes / task.graded : undefined);

function showTasks(parameters) {
  const search = parameters.search ?? "";
  if (byId("search").value !== search) byId("search").value = search;
  const words = search.toLowerCase().split(/\s+/);
  const found = report.tasks.filter((task) => words.every((word) => `${task.name} ${task.source ?? ""}`.toLowerCase().includes(word)));
  const inPart = (part) => (task) => !part || task.part === part;
  const hasTag = (tag) => (task) => !tag || task.tags.includes(tag);

  const parts = [["", "All"], ...Object.entries(PARTS)].map(([part, title]) => {
    const count = found.filter(hasTag(parameters.show)).filter(inPart(part)).length;
    return chip(addressWith({ set: part, page: "" }), `set ${part}`, title, count, part === (parameters.set ?? ""));
  });
  fill(byId("parts"), ...(hasBothParts ? parts : []));

  const candidates = found.filter(inPart(parameters.set));
  const filters = [["", "Any result"], ...report.filters].filter(([tag]) => isOffered(tag, parameters)).map(([tag, title]) => {
    const count = candidates.filter(hasTag(tag)).length;
    return chip(addressWith({ show: tag, page: "" }), `show ${tag}`, title, count, tag === (parameters.show ?? ""));
  });
  fill(byId("filters"), ...filters);
  fill(byId("task-table"), tableView(candidates.filter(hasTag(parameters.show)), taskColumns(), parameters, "task"));
}

// A filter that no task passes is offered only where "none" is an answer that a reader looks for.
function isOffered(tag, parameters) {
  const isCommon = ["", "never-rewarded", "set-aside", "flagged", parameters.show].includes(tag);
  return isCommon || report.tasks.some((task) => task.tags.includes(tag) || (tag === "newly-passing" && task.after));
}

function taskColumns() {
  const number = (key, title, value, className = "") => ({
    key,
    title,
    value,
    className,
    cell: (task) => value(task) !== undefined && rounded(value(task)),
  });
  const comparison = [
    number("before", "Before", (task) => task.before?.mean),
    number("after", "After", (task) => task.after?.mean),
    { key: "change", title: "Change", className: "wide-only", value: (task) => task.change, cell: changeCell },
  ];
  const isCompared = report.tasks.some((task) => task.after);
  return [
    { key: "name", title: "Task", className: "name", startsAscending: true, value: (task) => task.name, cell: nameCell },
    ...(isCompared ? comparison : []),
    number("mean", "Mean reward", (task) => task.mean, isCompared ? "wide-only" : ""),
    { key: "passed", title: "Pass rate", value: passRate, cell: passCell },
    { title: "Notes", className: "notes wide-only", cell: (task) => element("div", "pills", ...taskPills(task)) },
  ];
}

function nameCell(task) {
  const facts = [hasBothParts && task.part, task.source, task.pair.length && !task.hasText && "text not in this page"];
  return element(
    "div",
    "",
    link(taskAddress(task), "", `task ${task.part} ${task.name}`, task.name),
    element("small", "", facts.filter(Boolean).join(" · ")),
    element("div", "pills narrow-only", ...taskPills(task)),
  );
}

function changeCell(task) {
  if (task.change === undefined) return null;
  return element("span", ["down", "level", "up"][Math.sign(task.change) + 1], signed(task.change));
}

function passCell(task) {
  if (!task.graded) return null;
  return element("div", "", `${Math.round(100 * passRate(task))}%`, element("small", "", `${task.passes} of ${task.graded}`));
}

function taskPills(task) {
  const tags = task.tags.filter((tag) => tag in PILL_TONES);
  return tags.map((tag) => element("span", `pill ${PILL_TONES[tag]}`, filterTitles.get(tag)));
}

// Typing begins one entry in the browser's history, so that Back leaves the search in one move.
function followSearch() {
  const input = byId("search");
  input.addEventListener("input", () => {
    const address = addressWith({ search: input.value, page: "" });
    if (currentAddress().parameters.search && input.value) location.replace(address);
    else location.assign(address);
  });
}

function showTask(parameters) {
  const view = byId("task-view");
  const name = parameters.name ?? "";
  const task = report.tasks.find((each) => each.name === name && (!parameters.set || each.part === parameters.set));
  if (!task) {
    fill(view, heading(name || "No task"), element("div", "card stack", ...howToAdd("This task is", name)));
    return;
  }
  const defaults = task.pair.map((key) => report.episodes.get(key));
  const sides = chosenSides(parameters, defaults, (episode) => episode.group.task === task);
  const episodes = sides.map(({ side, episode }) => episodeView(episode, titleInTask(episode), side));
  fill(
    view,
    element("div", "title", heading(task.name), element("div", "pills", ...taskPills(task))),
    element("p", "summary", taskSummary(task)),
    task.setAside && element("div", "notice", element("p", "", task.setAside), task.paidCommand && commandBox(task.paidCommand)),
    task.pair.length && !episodes.length && element("div", "card stack", ...howToAdd("This task's episodes are", name)),
    element("div", "pair", ...episodes),
    task.part === "training" && episodes.length && highlightLegend(),
    task.groups.length > 1 && taskHistory(task, sides),
  );
}

// The title follows from the episode itself, so no choice of episodes can put one under the wrong title.
function titleInTask(episode) {
  const { task, key } = episode.group;
  if (key === task.before?.group) return "Before";
  return key === task.after?.group ? "After" : rankOf(episode);
}

function taskSummary(task) {
  const sentences = [`A ${task.part} task${task.source ? ` from ${task.source}` : ""}.`];
  if (task.change !== undefined) {
    sentences.push(`Its mean reward was ${rounded(task.before.mean)} before, and ${rounded(task.after.mean)} after.`);
  }
  if (task.graded) sentences.push(`In all, ${task.passes} of ${counted(task.graded, "episode")} passed.`);
  return sentences.join(" ");
}

// Every group of the task, with a link for each episode. The first group's go to the left side, and the others' right.
function taskHistory(task, sides) {
  const shown = sides.map(({ episode }) => episode);
  const rows = task.groups.map((group, place) => {
    const links = rewardLinks(group, place === 0 ? "left" : "right", shown);
    for (const { dataset } of links.children) Object.assign(dataset, { focus: `${dataset.focus} in history`, reveals: ".pair" });
    const label = element("span", "", group.round.label, group.isAided && element("small", "", "given a prefix"));
    return element("li", "", label, links);
  });
  const missing = task.groupCount - task.groups.length;
  return element(
    "div",
    "card stack",
    element("h2", "", "Every episode of this task"),
    element("ul", "history", ...rows),
    element("p", "note", "Choose a reward to show its episode above. Green ones passed, and the text of dashed ones is not in this page."),
    missing && element("p", "note", `This page leaves out ${counted(missing, "group")} of the task.`),
  );
}
