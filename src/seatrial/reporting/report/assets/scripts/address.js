// Each view has an address, such as #/tasks?show=never-rewarded. The page is always drawn from the address alone, so
// Back, Forward, a reload and a copied link all show the same thing.

// Parameters that are empty are left out.
function addressOf(view, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return `#/${view}${query && "?"}${query}`;
}

function currentAddress() {
  const [, view = "", query = ""] = location.hash.match(/^#\/([a-z]*)\??(.*)$/s) ?? [];
  return { view, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

// The current address, with some parameters changed.
function addressWith(changes) {
  const { view, parameters } = currentAddress();
  return addressOf(view, { ...parameters, ...changes });
}

// `views` maps each view's name to the function that draws it from its parameters. The first is the default.
function followAddress(views) {
  const places = new Map(); // Where the reader was at each address: the scroll position and the focused control.
  let shown = null;

  function show() {
    const { focus: focusKey, reveals } = document.activeElement?.dataset ?? {};
    const place = { top: scrollY, focusKey };
    if (shown) places.set(shown.hash, place);
    const address = currentAddress();
    const view = views.has(address.view) ? address.view : [...views.keys()][0];
    const section = byId(`${view}-view`);
    for (const each of document.querySelectorAll(".view")) each.hidden = each !== section;
    markNavigation(view === "task" ? "tasks" : view);
    views.get(view)(address.parameters);
    if (shown) restore(section, shown.view === view ? place : places.get(location.hash), shown.view !== view);
    // A control below what it changes names that part, which then comes into view.
    if (reveals && shown?.view === view) section.querySelector(reveals)?.scrollIntoView();
    shown = { view, hash: location.hash };
  }

  history.scrollRestoration = "manual";
  addEventListener("hashchange", show);
  show();
}

function markNavigation(view) {
  for (const each of document.querySelectorAll("nav a")) {
    each.removeAttribute("aria-current");
    markCurrent(each, each.hash === `#/${view}`);
  }
}

function restore(section, place, isNewView) {
  const control = [...section.querySelectorAll("[data-focus]")].find((each) => each.dataset.focus === place?.focusKey);
  const hasLostFocus = isNewView || document.activeElement === document.body;
  if (hasLostFocus) (control ?? section.querySelector("h2"))?.focus({ preventScroll: true });
  scrollTo(0, place?.top ?? 0);
}
