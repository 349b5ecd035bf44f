// Shows a plot's values under the pointer, or one by one with the arrow keys.

function addTooltips(plot) {
  const tooltips = JSON.parse(plot.dataset.tooltips);
  const label = element("span", "");
  label.setAttribute("aria-live", "polite");
  const cursor = plot.appendChild(element("div", "cursor", label));
  let shown = tooltips.length - 1;

  function show(index) {
    shown = Math.max(0, Math.min(tooltips.length - 1, index));
    const [place, text] = tooltips[shown];
    label.textContent = text;
    cursor.style.left = `${place}%`;
    cursor.className = `cursor ${place > 50 ? "leftwards" : "rightwards"}`;
  }

  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const distances = tooltips.map(([place]) => Math.abs(place - (100 * (event.clientX - box.left)) / box.width));
    show(distances.indexOf(Math.min(...distances)));
  });
  plot.addEventListener("focus", () => show(shown));
  plot.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !event.altKey && !event.metaKey) show(shown + move);
  });
}
