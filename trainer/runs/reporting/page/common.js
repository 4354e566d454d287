// The page's data, and what its other scripts build elements with. They are joined into one, with this first.
// Whatever a model or a user wrote reaches the page as a text node alone, and never reaches the chart library.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const count = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const figure = (value) => (Math.abs(value) >= 1000 ? value.toFixed(0) : String(Number(value.toPrecision(4))));
const distinct = (values) => [...new Set(values)];
// Returns the item with the lowest cost, or undefined if there is none.
const cheapest = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function button(text, onClick) {
  return Object.assign(element("button", "", text), { onclick: onClick });
}

// Returns the parts of a text, with what the one group of `pattern` matches inside an element `tag`.
function wrapped(text, pattern, tag) {
  return pattern ? text.split(pattern).map((part, place) => (place % 2 ? element(tag, "", part) : part)) : [text];
}

const prose = (text) => wrapped(text, /`([^`]+)`/, "code");
