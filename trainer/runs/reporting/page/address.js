// The page's state, which is all in its address: `#run=1&step=7`. A control only changes the address, and each
// part of the page draws itself from that. So Back, Forward, a reload and a copied link all show the same view.

const address = {
  listeners: [],

  // Returns the value of one part of the state, which is "" by default.
  get(name) {
    return new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
  },

  // Sets some parts of the state. With `replace`, Back skips the present view.
  set(changes, { replace = false } = {}) {
    const state = new URLSearchParams(location.hash.slice(1));
    for (const [name, value] of Object.entries(changes)) {
      if (value === "") state.delete(name);
      else state.set(name, value);
    }
    if (String(state) === location.hash.slice(1)) return;
    history[replace ? "replaceState" : "pushState"](null, "", `#${state}`);
    this.notify();
  },

  // Calls `draw` now, and again whenever one of the parts `names` has changed.
  watch(names, draw) {
    let drawn;
    const listener = () => {
      const state = JSON.stringify(names.map(this.get));
      if (state !== drawn) {
        drawn = state;
        draw();
      }
    };
    this.listeners.push(listener);
    listener();
  },

  notify() {
    for (const listener of this.listeners) listener();
  },

  // Ties a switch to the state. The part `name` lists the switches that are not as they were at first.
  bindSwitch(name, id, show) {
    const flipped = () => this.get(name).split(" ").filter(Boolean);
    this.watch([name], () => show(flipped().includes(id)));
    return () => {
      const others = flipped().filter((each) => each !== id);
      this.set({ [name]: (flipped().includes(id) ? others : [...others, id]).join(" ") });
    };
  },
};

addEventListener("popstate", () => address.notify());

for (const details of document.querySelectorAll("details")) {
  const atFirst = details.open;
  const flip = address.bindSwitch("folds", details.id, (isFlipped) => (details.open = atFirst !== isFlipped));
  details.querySelector("summary").onclick = (event) => {
    event.preventDefault();
    flip();
  };
}
