// Reads the JSON that episodes/page_data.py writes, and links its tasks, rounds, groups and episodes to each other.

function readReport() {
  const report = JSON.parse(byId("data").textContent);
  for (const owner of [...report.tasks, ...report.rounds]) owner.groups = [];
  report.episodes = new Map();
  report.groups = new Map();
  for (const [key, roundPlace, taskPlace, isAided, members] of report.groupRows) {
    const group = { key, round: report.rounds[roundPlace], task: report.tasks[taskPlace], isAided };
    group.episodes = members.map((member) => readEpisode(group, member));
    for (const episode of group.episodes) report.episodes.set(episode.key, episode);
    group.round.groups.push(group);
    group.task.groups.push(group);
    report.groups.set(key, group);
  }
  return report;
}

function readEpisode(group, [endOfKey, result, marks]) {
  const isGraded = typeof result === "number";
  return {
    key: group.key + endOfKey,
    group,
    reward: isGraded ? result : null,
    cause: isGraded ? null : result,
    passed: marks.includes("p"),
    flagged: marks.includes("f"),
    wasRetried: marks.includes("r"),
  };
}

const report = readReport();
let texts = null;

// Returns the episode's transcript and details, if the page holds them. They are most of the page, so they are parsed
// only when the first episode is shown.
function textOf(episode) {
  texts ??= new Map(Object.entries(JSON.parse(byId("texts").textContent)));
  return texts.get(episode.key);
}

// The members that count for a group: its graded last attempts, from the highest reward to the lowest.
function gradedOf(group) {
  return group.episodes.filter((episode) => episode.reward !== null && !episode.wasRetried);
}
