// A list in which one item is selected, and the arrow keys that operate such lists.

const ITEMS_PER_PAGE = 100;
const ROWS_IN_SIGHT = 6;
const STEP_KEYS = new Map([["ArrowLeft", -1], ["ArrowRight", 1]]);
const LIST_KEYS = new Map([["ArrowUp", -1], ["ArrowDown", 1]]);

addEventListener("keyup", (event) => (STEP_KEYS.has(event.key) || LIST_KEYS.has(event.key)) && saveView());

/** Return whether a key is not meant for the browser or for a form's field, and no other section has used it. */
function isFreeKey(event) {
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  return !hasModifier && !event.defaultPrevented && !event.target.matches("input, select");
}

/**
 * Mark the button of `selected` in a map from items to buttons. Scroll `container` to it, but never the page.
 * Only that button is in the tab order, since the arrow keys lead to the others.
 */
function markSelected(buttons, selected, container, takesFocus) {
  const current = buttons.get(selected);
  const tabStop = current ?? buttons.values().next().value;
  for (const button of buttons.values()) {
    button.ariaPressed = String(button === current);
    button.tabIndex = button === tabStop ? 0 : -1;
  }
  if (!current) return;
  if (takesFocus) current.focus({ preventScroll: true });

  const { top, bottom } = current.getBoundingClientRect();
  const visible = container.getBoundingClientRect();
  const margin = parseFloat(getComputedStyle(current).scrollMarginTop); // the room for a heading that sticks to the top
  if (top - margin < visible.top) container.scrollTop += top - margin - visible.top;
  else if (bottom > visible.bottom) container.scrollTop += bottom - visible.bottom;
}

class SelectionList {
  #items = [];
  #headingFor = null;
  #buttons = new Map();
  #moreButton = el("button.more", "Show more");
  #buttonFor;
  #onSelect;

  /** `buttonFor` creates the button of an item, and `onSelect` is called with the item that the user clicks. */
  constructor(node, buttonFor, onSelect) {
    this.node = node;
    this.#buttonFor = buttonFor;
    this.#onSelect = onSelect;
    this.#moreButton.onclick = () => onSelect(this.#items[this.#buttons.size]);
  }

  /** Replace the list. `headingFor(item, previousItem)` may return a node to put before an item. */
  show(items, headingFor = null) {
    this.#items = items;
    this.#headingFor = headingFor;
    this.#buttons.clear();
    this.node.replaceChildren();
    this.node.scrollTop = 0;
    this.#addPage();
  }

  select(item) {
    const hadFocus = this.node.contains(document.activeElement);
    const position = this.#items.indexOf(item);
    while (position >= this.#buttons.size) this.#addPage();
    markSelected(this.#buttons, item, this.node, hadFocus);
  }

  focus() {
    this.node.querySelector("[tabindex='0']")?.focus({ preventScroll: true });
  }

  #addPage() {
    const start = this.#buttons.size;
    let previous = this.#items[start - 1];
    this.#moreButton.remove();
    for (const item of this.#items.slice(start, start + ITEMS_PER_PAGE)) {
      const heading = this.#headingFor?.(item, previous);
      if (heading) this.node.append(heading);
      const button = withProperties(this.#buttonFor(item), { onclick: () => this.#onSelect(item) });
      this.#buttons.set(item, button);
      this.node.append(button);
      previous = item;
    }
    if (this.#buttons.size < this.#items.length) this.node.append(this.#moreButton);
  }
}
