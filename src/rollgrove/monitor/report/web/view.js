// The view: the filters, the selected group, the compared evaluations and the chart settings. It is kept in the URL's
// fragment, so that a reload or a copied link shows the same.

let view = new URLSearchParams();
const viewListeners = [];

/** Call `listener` when the page has been built, and whenever the user changes the URL. */
const onViewLoaded = (listener) => viewListeners.push(listener);

function loadView() {
  view = new URLSearchParams(location.hash.slice(1));
  for (const listener of viewListeners) listener();
}

/** Change entries of the view. An empty value is the default, and removes its entry. */
function setView(entries) {
  for (const [name, value] of Object.entries(entries)) {
    if (value === "") view.delete(name);
    else view.set(name, value);
  }
}

/** Write the view to the URL. Browsers limit how often that may happen, so a held key or a drag saves at its end. */
function saveView() {
  history.replaceState(null, "", `#${view}`);
}

addEventListener("hashchange", loadView);
