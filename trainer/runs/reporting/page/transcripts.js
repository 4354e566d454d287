// Draws a group of rollouts: its prompt, and each rollout's figures and turns.

// The class of a turn, by the first word of its role.
const TURN_KINDS = new Map([
  ...["reasoning", "call", "tool", "error", "branch"].map((kind) => [kind, kind]),
  ["not", "not-run"],
  ["note", "remark"],
]);
const DROPPED = {
  replaced: "replaced, since its rewards are all equal: not trained on",
  spare: "a spare refill: not trained on",
  true: "dropped: not trained on",
};

const IMAGE = /\[(sha256:[0-9a-f]{64})\]/;

function drawImage(name) {
  const alt = `[image ${name.slice(7, 15)}]`;
  const jpeg = data.thumbnails[name];
  return jpeg ? Object.assign(element("img", "thumbnail"), { alt, src: `data:image/jpeg;base64,${jpeg}` }) : alt;
}

function drawTurns(turns, pattern) {
  return turns.map(([role, text]) => {
    const parts = text.split(IMAGE).flatMap((part, n) => (n % 2 ? [drawImage(part)] : wrapped(part, pattern, "mark")));
    const said = element("div", "text", ...parts);
    return element("div", `turn ${TURN_KINDS.get(role.split(" ")[0]) ?? "said"}`, element("div", "role", role), said);
  });
}

function drawRollout({ label, failure, reward, advantage, tokens, facts, turns }, pattern) {
  const fact = (name, value, kind = "") => element("span", kind, `${name} `, element("b", "", value));
  const head = element("div", "facts");
  if (label) head.append(element("b", "label", label));
  if (failure) head.append(element("b", "failure", ...wrapped(failure, pattern, "mark")));
  if (reward != null) head.append(fact("reward", figure(reward), "reward"));
  if (advantage != null) {
    const direction = ["down", "", "up"][Math.sign(advantage) + 1];
    head.append(fact("advantage", figure(advantage), `advantage ${direction}`));
  }
  if (tokens != null) head.append(fact("tokens", count(tokens), "tokens"));
  head.append(...facts.map(([name, value]) => fact(name, value)));
  return element("div", "rollout", head, ...drawTurns(turns, pattern));
}

function titleOf({ title, split, step, number }) {
  if (split === "train") return `step ${step}, group ${number}`;
  if (split) return `${split} at step ${step}, row ${number}`;
  return title ?? (step == null ? "" : `step ${step}`);
}

// `pattern` is the text to mark, and `follow` opens the group's prompt over time. Both may be missing.
function drawGroup(group, pattern, follow) {
  const head = element("div", "facts");
  if (titleOf(group)) head.append(element("span", "title", titleOf(group)));
  if (group.source) head.append(element("span", "source", "source ", element("b", "", group.source)));
  if (group.row) head.append(element("span", "row", group.row));
  if (group.dropped) head.append(element("b", "fate", DROPPED[group.dropped]));
  if (follow) head.append(button("This prompt over time", follow));
  const parts = [
    head,
    ...drawTurns(group.prompt, pattern),
    ...group.rollouts.map((each) => drawRollout(each, pattern)),
  ];
  return Object.assign(element("article", group.dropped ? "group dropped" : "group", ...parts), { tabIndex: -1 });
}
