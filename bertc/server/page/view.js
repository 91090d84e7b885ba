// Shows the results of a tagger and of other predictors. Offsets count code points.
import { $, createElement, createMessage, createParagraph, formatPercent, replaceSpans, setChildren, setMessage } from "./dom.js";
import { MESSAGES } from "./messages.js";

// The names are those of LTP's tag set, so a model with any other tag gets no legend.
function createLegend(results) {
  const tags = [...new Set(results.flatMap(({ pos }) => pos))].filter(Boolean).sort();
  if (!tags.length || !tags.every((tag) => `pos ${tag}` in MESSAGES)) return [];
  const entries = tags.flatMap((tag) => [createElement("dt", {}, tag), setMessage(createElement("dd"), `pos ${tag}`)]);
  return [createElement("li", { id: "legend", className: "card" }, createMessage("legend"), createElement("dl", {}, ...entries))];
}

export function showTags(passages, results) {
  const types = [...new Set(results.flatMap(({ entities }) => entities.map(({ type }) => type)))].sort();
  const getEntityClass = (type) => `entity colour-${types.indexOf(type) % 4}`;
  const createTypeLabel = (type) => (`entity ${type}` in MESSAGES ? setMessage(createElement("small"), `entity ${type}`) : createElement("small", {}, type));
  const textsByType = new Map(types.map((type) => [type, new Set()]));
  const paragraphs = results.map(({ spans, pos, entities }, passageIndex) => {
    const characters = [...passages[passageIndex].text];
    const tags = new Map(spans.map(([start], wordIndex) => [start, pos[wordIndex] ?? ""]));
    const ends = new Map(spans);
    // Some models' entities start or end inside a word, which is then shown in two parts.
    function createWords(from, to) {
      const parts = [];
      for (let start = from, end; start < to; start = end) {
        end = Math.min(ends.get(start) ?? start + 1, to);
        const text = characters.slice(start, end).join("");
        parts.push(ends.has(start) ? createElement("span", { className: "word" }, text, createElement("small", {}, tags.get(start))) : text);
      }
      return parts;
    }
    let offset = 0;
    const parts = entities.flatMap(({ type, start, end, text }) => {
      const before = createWords(offset, start);
      offset = end;
      textsByType.get(type).add(text);
      return [...before, createElement("span", { className: getEntityClass(type) }, ...createWords(start, end), createTypeLabel(type))];
    });
    return createParagraph([...parts, ...createWords(offset, characters.length)]);
  });
  setChildren($("result-text"), paragraphs);
  const cards = types.map((type) => createElement("li", { className: "card" }, createElement("span", { className: getEntityClass(type) }, createTypeLabel(type)), createElement("p", { lang: "zh" }, [...textsByType.get(type)].join("、"))));
  setChildren($("list"), [...cards, ...createLegend(results)]);
  const countItems = (field) => results.reduce((sum, result) => sum + result[field].length, 0);
  setMessage($("summary"), "counts", countItems("words"), countItems("entities"));
  return { getText: () => JSON.stringify(results.map((result, passageIndex) => ({ ...passages[passageIndex], ...result }))) };
}

export function showPrediction([{ text }], [result]) {
  const texts = [text].flat();
  const createProbabilityCard = (rows) => createElement("li", { className: "card probabilities" }, ...rows.flatMap(([name, value]) => [createElement("span", { lang: "zh" }, name), createElement("meter", { value }), formatPercent(value)]));
  const highlightSpans = (spans, getText) => replaceSpans([...texts.at(-1)], spans, (span) => createElement("mark", { className: "highlight" }, getText(span)));
  let lastParts = [texts.at(-1)];
  let cards = [];
  setMessage($("summary"), "");
  if (Array.isArray(result) && result.every((mask) => mask.guesses)) {
    lastParts = highlightSpans(result, ({ guesses }) => guesses[0].text);
    cards = result.map(({ guesses }) => createProbabilityCard(guesses.map(({ text, probability }) => [text, probability])));
    if (!result.length) setMessage($("summary"), "noMask");
  } else if (result.probabilities) {
    cards = [createProbabilityCard(Object.entries(result.probabilities).sort((first, second) => second[1] - first[1]))];
  } else if (result.text) {
    lastParts = highlightSpans([result], () => result.text);
    cards = [createProbabilityCard([[result.text, result.probability]])];
  } else if (result.text === "") setMessage($("summary"), "noAnswer");
  else cards = [createElement("li", { className: "card" }, JSON.stringify(result))];
  setChildren($("result-text"), [...texts.slice(0, -1).map((text) => createParagraph([text])), createParagraph(lastParts)]);
  setChildren($("list"), cards);
  return { getText: () => JSON.stringify(result) };
}
