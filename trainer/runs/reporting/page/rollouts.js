// The browser of rollouts. It lists those of one run that pass all of the filters in the page's address.

const AT_ONCE = 20;
const NO_FILTERS = { split: "", source: "", step: "", order: "", search: "", prompt: "", finding: "", shown: "" };
const rolloutsIn = (groups) => groups.flatMap((group) => group.rollouts);
// For each run, the groups that the page has of each prompt.
const groupsByPrompt = data.runs.map((run) => Map.groupBy(run.groups, (group) => group.key));

// Shows the rollouts that some filters select, with no other filter, and takes the reader there.
function openRollouts(filters) {
  address.set({ ...NO_FILTERS, ...filters });
  byId("rollouts").scrollIntoView();
  byId("caption").focus({ preventScroll: true });
}

// Returns the action that follows a group's prompt, if the page has more of it.
function follower(run, { key, times }) {
  if (times > 1 || groupsByPrompt[run].get(key)?.length > 1) return () => openRollouts({ run, prompt: key });
}

// Returns the view that the address asks for. An address may be of another page, so what is unknown is ignored.
function currentView() {
  const view = Object.fromEntries(Object.keys(NO_FILTERS).map((name) => [name, address.get(name)]));
  const pick = (items, name) => (/^\d+$/.test(address.get(name)) ? items[Number(address.get(name))] : undefined);
  const run = pick(data.runs, "run") ?? data.runs.find((each) => each.groups.length);
  return {
    ...view,
    run,
    place: data.runs.indexOf(run),
    step: /^\d+$/.test(view.step) ? Number(view.step) : "",
    order: ["best", "worst"].includes(view.order) ? view.order : "",
    finding: pick(run.findings, "finding"),
    shown: Math.max(AT_ONCE, Number(view.shown) || 0),
    pattern: view.search ? new RegExp(`(${view.search.replace(/[^\w\s]/g, "\\$&")})`, "i") : null,
  };
}

// Returns the groups that pass a view's filters, in its order.
function select({ run, split, source, step, prompt, order, pattern, finding }) {
  if (finding) return finding.evidence;
  const holds = (turns) => turns.some(([, text]) => pattern.test(text));
  const passes = (group, each) =>
    !pattern || holds(group.prompt) || holds(each.turns) || holds([["", each.failure ?? ""]]);
  const byReward = (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0;
  const groups = run.groups
    .filter((group) => (!split || group.split === split) && (step === "" || group.step === step))
    .filter((group) => (!source || group.source === source) && (!prompt || group.key === prompt))
    .map((group) => ({ ...group, rollouts: group.rollouts.filter((each) => passes(group, each)).sort(byReward) }))
    .filter((group) => group.rollouts.length)
    .sort((a, b) => (prompt ? a.step - b.step : b.step - a.step));
  if (!order) return groups;
  return groups
    .flatMap((group) =>
      group.rollouts.filter((each) => each.reward !== null).map((one) => ({ ...group, rollouts: [one] })),
    )
    .sort((a, b) => (order === "best" ? 1 : -1) * byReward(a.rollouts[0], b.rollouts[0]));
}

function captionOf(view, groups) {
  const { run, split, source, step, prompt, order, search, finding } = view;
  if (finding) return [`${run.name}: ${finding.title}. `, ...prose(finding.detail)];
  const scope = [
    run.name,
    split,
    source,
    step !== "" && `step ${step}`,
    prompt && "one prompt",
    search && `with “${search}”`,
  ];
  const sorting = order ? `${order} reward first` : step === "" && `${prompt ? "earliest" : "latest"} step first`;
  const found = [counted(rolloutsIn(groups).length, "rollout"), groups.length && sorting];
  return [`${scope.filter(Boolean).join(", ")}: ${found.filter(Boolean).join(", ")}.`, ...remarksOn(view)];
}

// Returns what the list alone would not tell: what the page lacks of it, and why a mean is not the curve's.
function remarksOn({ run, split, source, step, prompt }) {
  if (step !== "" && !run.groups.some((group) => group.step === step && (!split || group.split === split))) {
    return prose(` This page has none of that step. If the run has, \`rlk report --steps ${step}\` gives them.`);
  }
  if (split && split !== "train") return [];
  const trained = run.groups.filter((group) => group.split === "train");
  if (prompt) {
    const own = trained.filter((group) => group.key === prompt);
    return own.length
      ? [` Training drew it ${counted(own[0].times, "time")}, of which the page has ${own.length}.`]
      : [];
  }
  const inStep = trained.filter((group) => group.step === step);
  const remarks = [];
  if (rolloutsIn(inStep).length < run.inStep[step]) {
    remarks.push(
      ` The page has ${count(rolloutsIn(inStep).length)} of the step's ${count(run.inStep[step])} training rollouts.`,
    );
  }
  const reward = run.rewardInStep[step]?.[source];
  if (inStep.some((group) => group.dropped && (!source || group.source === source)) && Number.isFinite(reward)) {
    remarks.push(` The curve's reward, ${figure(reward)}, is the mean of the first draw, without the refills.`);
  }
  return remarks;
}

// Fills a select with [value, text] pairs, and hides it if there is nothing to choose.
function offer(id, options, chosen) {
  byId(id).replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  byId(id).value = chosen;
  byId(id).parentElement.hidden = options.length < 2;
}

function drawControls(view) {
  const { run, place, split, source, step, order, search, finding } = view;
  const withAll = (values) => [
    ["", "all"],
    ...distinct(values)
      .filter((each) => (each ?? "") !== "")
      .map((each) => [each, each]),
  ];
  const inSplit = run.groups.filter((group) => !split || group.split === split);
  offer(
    "run",
    data.runs.map(({ name }, each) => [each, name]),
    place,
  );
  offer("split", withAll([...run.groups.map((group) => group.split), split]), split);
  offer("source", withAll([...run.groups.map((group) => group.source), source]), source);
  offer("step", withAll([...inSplit.map((group) => group.step), step].sort((a, b) => a - b)), step);
  for (const each of document.querySelectorAll("[data-order]"))
    each.ariaPressed = !finding && each.dataset.order === order;
  byId("search").value = search;
  byId("clear").hidden = !(finding || split || source || step !== "" || search || view.prompt);
  byId("left-out").replaceChildren(...prose(run.leftOut));
}

function drawList(view, groups) {
  const { run, place, step, prompt, pattern, shown } = view;
  const list = byId("groups");
  const hadFocus = list.contains(document.activeElement);
  const follow = (group) => (prompt ? undefined : follower(place, group));
  list.replaceChildren(...groups.slice(0, shown).map((group) => drawGroup(group, pattern, follow(group))));
  if (hadFocus) byId("caption").focus({ preventScroll: true });
  if (groups.length > shown) {
    const showMore = () => {
      address.set({ shown: shown + AT_ONCE }, { replace: true });
      list.children[shown].focus();
    };
    list.append(button(`${count(groups.length - shown)} more`, showMore));
  }
  if (step !== "" && !groups.length) {
    const nearest = cheapest(select({ ...view, step: "" }), (group) => Math.abs(group.step - step));
    if (nearest)
      list.append(button(`The nearest on this page: step ${nearest.step}`, () => refine({ step: nearest.step })));
  }
}

// Changes some filters and keeps the others. A finding's rollouts have no filters, so this leaves them.
function refine(filters, options) {
  address.set({ finding: "", shown: "", ...filters }, options);
}

function startBrowser() {
  address.watch(["run", ...Object.keys(NO_FILTERS)], () => {
    const view = currentView();
    const groups = select(view);
    drawControls(view);
    byId("caption").replaceChildren(...captionOf(view, groups));
    drawList(view, groups);
  });
  for (const name of ["run", "split", "source", "step"])
    byId(name).onchange = () => refine({ [name]: byId(name).value });
  for (const each of document.querySelectorAll("[data-order]")) {
    each.onclick = () => {
      refine({ order: each.dataset.order });
      byId("caption").focus();
    };
  }
  // Back undoes a whole search, and not each of its letters.
  let isTyping = false;
  byId("search").oninput = () => {
    refine({ search: byId("search").value }, { replace: isTyping });
    isTyping = true;
  };
  byId("search").onblur = () => (isTyping = false);
  addEventListener("popstate", () => (isTyping = false));
  byId("search").form.onsubmit = (event) => event.preventDefault();
  byId("clear").onclick = () => openRollouts({});
  for (const each of document.querySelectorAll("button[data-finding]"))
    each.onclick = () => openRollouts({ ...each.dataset });
  // A link to some rollouts opens on them. After a reload, the browser returns to where the reader was.
  const isLink = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  if (isLink && ["run", ...Object.keys(NO_FILTERS)].some(address.get)) byId("rollouts").scrollIntoView();
}

for (const list of document.querySelectorAll(".samples")) {
  const run = Number(list.dataset.run);
  list.append(...data.runs[run].samples.map((group) => drawGroup(group, null, follower(run, group))));
}
if (byId("rollouts")) startBrowser();
