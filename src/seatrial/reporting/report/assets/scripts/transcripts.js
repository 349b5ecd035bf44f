// Draws one episode: its reward and the reward's parts, the verifier's output, and its turns.

// `title` says what the episode is to its view, such as "Before". `side` is the address's parameter that names it.
function episodeView(episode, title, side) {
  const text = textOf(episode);
  const outcome = episode.reward === null ? `error: ${episode.cause}` : rounded(episode.reward);
  const head = element(
    "div",
    "head",
    element("h3", "", title, element("b", "", outcome)),
    element("div", "pills", ...episodePills(episode, text)),
    element("p", "facts", facts(episode, text).join(" · "), element("br"), element("code", "", episode.key)),
    episode.group.episodes.length > 1 && rewardLinks(episode.group, side, [episode]),
  );
  return element("article", "card episode", head, ...(text ? embeddedParts(text) : [notEmbedded(episode)]));
}

function episodePills(episode, text) {
  const isTraining = episode.group.round.kind !== "evaluation";
  const training = text?.idle ? `Not trained: ${text.idle}` : text && `Trained, advantage ${signed(text.advantage)}`;
  return [
    episode.passed && element("span", "pill raised", "Passed"),
    episode.flagged && element("span", "pill warning", "Flagged"),
    episode.group.isAided && element("span", "pill warning", "Given a prefix"),
    text && (isTraining || episode.wasRetried) && element("span", `pill training ${toneOf(text)}`, training),
  ];
}

function facts(episode, text) {
  if (!text) return [episode.group.round.label];
  const size = [counted(text.turnCount, "turn"), `${counted(text.tokens, "token")} sampled`, `${rounded(text.seconds)} s`];
  return [episode.group.round.label, text.ending, ...size];
}

// A link for each of the group's episodes, which puts it on one side of the view.
function rewardLinks(group, side, shown) {
  const links = group.episodes.map((episode) => {
    const label = episode.reward === null ? "error" : rounded(episode.reward);
    const classes = [episode.passed && "passed", episode.wasRetried && "retried", !textOf(episode) && "absent"];
    const made = link(addressWith({ [side]: episode.key }), classes.filter(Boolean).join(" "), `${side} ${episode.key}`, label);
    made.title = [episode.key, episode.cause, episode.wasRetried && "retried", !textOf(episode) && "not in this page"]
      .filter(Boolean)
      .join(", ");
    return markCurrent(made, shown.includes(episode));
  });
  return element("div", "members", ...links);
}

function notEmbedded(episode) {
  const failure = report.failures.find((each) => each.episode === episode.key);
  return element(
    "div",
    "absent-text stack",
    failure?.detail && element("pre", "detail", failure.detail),
    ...howToAdd("This episode's text is", episode.group.task.name),
  );
}

function howToAdd(subject, taskName) {
  return [
    element("p", "", `${subject} not in this page, which holds only a part of a large run. This writes the page again, with the task's episodes first:`),
    commandBox(`seatrial report ${document.body.dataset.folder} --task=${shellWord(taskName)}`),
  ];
}

function embeddedParts(text) {
  const parts = text.parts.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", rounded(value))));
  const notes = [text.touched && `Touched tests: ${text.touched}`, text.detail].filter(Boolean);
  const grading = element(
    "div",
    "grading",
    parts.length && element("dl", "parts", ...parts),
    ...notes.map((note) => element("pre", "detail", note)),
    element("p", "about", "Verifier's output"),
    verifierOutput(text.verifier),
  );
  const turns = element(
    "div",
    "turns",
    text.showsIds && element("p", "note", "The run folder has no tokenizer.json, so tokens are shown as ids."),
    ...text.turns.map((turn, place) => turnView(turn, text.turns[place - 1], toneOf(text))),
  );
  turns.tabIndex = 0;
  return [grading, turns];
}

function verifierOutput(output) {
  if (output === null) return element("p", "note", "The episode's folder in trials/ is gone, and the output with it.");
  if (!output) return element("p", "note", "It printed nothing.");
  const box = element("div", "verifier", element("pre", "", output));
  box.tabIndex = 0;
  return box;
}

// Returns the CSS class that colours an episode: not trained on, or trained with a positive or a negative advantage.
function toneOf(text) {
  if (text.idle) return "idle";
  return text.advantage > 0 ? "raised" : "lowered";
}

function turnView(turn, previous, tone) {
  const skipped = turn.number - (previous?.number ?? 0) - 1;
  const unit = turn.unit ?? "token";
  const branch = turn.branch?.tokens
    ? `Branch: goes on from the first ${counted(turn.branch.tokens, "token")} of turn ${turn.branch.turn}`
    : "Branch: a new context";
  const about = [`Turn ${turn.number}`, counted(turn.tokens, "token"), turn.cut && "cut short", turn.given && "given, not sampled"];
  return element(
    "div",
    "turn",
    skipped && element("span", "gap", `${counted(skipped, "turn")} left out`),
    turn.branch && element("p", "branch", branch),
    turn.context.length && contextView(turn.context, unit),
    element("p", "about", about.filter(Boolean).join(" · ")),
    element("pre", "sampled", ...pieces(turn.sampled, unit, "mark", turn.given ? "given" : tone)),
  );
}

// Each part is either text, or the number of tokens or characters that were left out at that place.
function pieces(parts, unit, tag, className) {
  return parts.map((part) =>
    typeof part === "number" ? element("span", "gap", `${counted(part, unit)} left out`) : element(tag, className, part),
  );
}

// A long context is folded at first. Only its end is visible, because that is what the model replies to.
function contextView(parts, unit) {
  const text = element("pre", "context", ...pieces(parts, unit, "span", ""));
  if (text.textContent.length < 900 && text.textContent.split("\n").length < 14) return text;
  const toggle = element("button", "unfold", "Show the whole context");
  const box = element("div", "folded", toggle, element("div", "window", text));
  toggle.onclick = () => {
    toggle.textContent = box.classList.toggle("folded") ? "Show the whole context" : "Fold the context";
  };
  return box;
}

function highlightLegend() {
  const marks = { raised: "Trained towards", lowered: "Trained away from", idle: "Sampled, not trained" };
  const items = Object.entries(marks).map(([tone, title]) => element("li", "", element("mark", tone, title)));
  return element("ul", "marks", ...items, element("li", "", "Context"));
}

// The episode's place among its group's rewards.
function rankOf(episode) {
  const rewards = gradedOf(episode.group).map((each) => each.reward);
  if (episode.wasRetried) return "Retried";
  if (episode.reward === null) return "Errored";
  if (rewards[0] === rewards.at(-1)) return rewards.length > 1 ? "Tied" : "Reward";
  if (episode.reward === rewards[0]) return "Best";
  return episode.reward === rewards.at(-1) ? "Worst" : "Between";
}

// The two sides of a view: the episodes that the address names if `allows` them, and otherwise the `defaults`.
function chosenSides(parameters, defaults, allows) {
  return ["left", "right"].flatMap((side, place) => {
    const named = report.episodes.get(parameters[side]);
    const episode = named && allows(named) ? named : defaults[place];
    return episode ? [{ side, episode }] : [];
  });
}
