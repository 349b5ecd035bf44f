// Starts the page. The views without a function are whole in its HTML.

const nothingToDraw = () => {};

document.querySelectorAll(".plot").forEach(addTooltips);
document.querySelectorAll(".with-code").forEach(markCode);
followSearch();
followAddress(
  new Map([
    ["overview", nothingToDraw],
    ["tasks", showTasks],
    ["task", showTask],
    ["episodes", showEpisodes],
    ["errors", showErrors],
    ["metrics", nothingToDraw],
    ["settings", nothingToDraw],
  ]),
);
