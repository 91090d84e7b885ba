// Shows what a review omits: a document's unchecked text, and the edits that cannot be written.
import { $, createEditContext, createElement, createLocation, createMessage, setChildren, setMessage } from "./dom.js";

const createRow = (...cells) => createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell)));

// Pasted text has no `coverage`.
export function showCoverage(coverage) {
  $("coverage").hidden = !coverage;
  if (!coverage) return;
  const { checked_count, excluded_count, unchecked_count, unchecked } = coverage;
  setMessage($("counts"), "coverage", checked_count, excluded_count, unchecked_count);
  $("unchecked").hidden = !unchecked.length;
  $("unchecked").open = false;
  setMessage($("unchecked").querySelector("summary"), "unchecked", unchecked.length);
  const rows = unchecked.map(({ location, reason, han_count, excerpt }) =>
    createRow(createLocation(location), createMessage(`reason ${reason}`), han_count ? createMessage("hanCount", han_count) : "", createElement("span", { lang: "zh" }, excerpt)),
  );
  setChildren($("unchecked").querySelector("tbody"), rows);
}

export function showManualEdits(passages, results) {
  const rows = results.flatMap(({ manualEdits = [] }, index) => {
    const characters = manualEdits.length ? [...passages[index].text] : [];
    return manualEdits.map((edit) => createRow(createLocation(passages[index].location), createEditContext(characters, edit)));
  });
  $("manual").hidden = !rows.length;
  setMessage($("manual").querySelector("summary"), "manualEdits", rows.length);
  setChildren($("manual").querySelector("tbody"), rows);
}
