// The view of one group of a step or an evaluation, with its best and its worst episode side by side.

function showEpisodes(parameters) {
  const view = byId("episodes-view");
  const rounds = report.rounds.filter((round) => round.groups.length);
  const group = chosenGroup(parameters, rounds);
  if (!group) {
    const reason = rounds.length ? "This page does not list that step or episode." : "No episode has finished.";
    fill(view, heading("Episodes"), element("p", "card empty", reason));
    return;
  }
  const round = group.round;
  const sides = chosenSides(parameters, extremesOf(group), (episode) => episode.group === group);
  const isRepeat = sides.length === 2 && sides[0].episode === sides[1].episode && !parameters.right;
  const controls = element(
    "div",
    "controls",
    menu("round", "From", rounds, round, (each) => each.label),
    menu("group", "Group", round.groups, group, groupLabel),
    link(taskAddress(group.task), "", "task", "This task over the run"),
    round.groups.length < round.size && element("span", "", `${round.groups.length} of ${counted(round.size, "group")}`),
  );
  const episodes = sides.slice(0, isRepeat ? 1 : 2).map(({ side, episode }) => episodeView(episode, rankOf(episode), side));
  fill(view, element("div", "heading", heading("Episodes"), highlightLegend()), controls, element("div", "pair", ...episodes));
}

// The address may name a group, an episode of it, or its round. With none, it means the last step.
function chosenGroup(parameters, rounds) {
  if (parameters.group) return report.groups.get(parameters.group);
  if (parameters.left) return report.episodes.get(parameters.left)?.group;
  if (parameters.right) return report.episodes.get(parameters.right)?.group;
  const round = parameters.round
    ? rounds.find((each) => each.key === parameters.round)
    : (rounds.findLast((each) => each.kind === "step") ?? rounds.at(-1));
  return round?.groups.find(hasText) ?? round?.groups[0];
}

function extremesOf(group) {
  const graded = gradedOf(group);
  const ranked = graded.length > 1 ? graded : group.episodes.filter((episode) => !episode.wasRetried);
  return ranked.length > 1 ? [ranked[0], ranked.at(-1)] : ranked;
}

function hasText(group) {
  return extremesOf(group).every(textOf);
}

function groupLabel(group) {
  const rewards = gradedOf(group).map((each) => rounded(each.reward));
  const errored = group.episodes.filter((each) => each.reward === null && !each.wasRetried).length;
  const range = rewards[0] === rewards.at(-1) ? rewards[0] : `${rewards.at(-1)} to ${rewards[0]}`;
  const notes = [errored && `${errored} errored`, group.isAided && "given a prefix", !group.episodes.some(textOf) && "no text"];
  return [group.task.name, range && `reward ${range}`, ...notes].filter(Boolean).join(" · ");
}

// A menu of rounds or groups, which goes to the address of the chosen one.
function menu(parameter, title, choices, chosen, labelOf) {
  const select = element("select", "", ...choices.map((choice) => element("option", "", labelOf(choice))));
  select.id = parameter;
  select.dataset.focus = parameter;
  select.selectedIndex = choices.indexOf(chosen);
  select.onchange = () => location.assign(addressOf("episodes", { [parameter]: choices[select.selectedIndex].key }));
  return element("label", "", title, select);
}
