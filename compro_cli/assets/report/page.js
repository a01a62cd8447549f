"use strict";
const ROWS_PER_PAGE = 60;
const FIGURE_HEIGHT = 270; // Pixels. It must equal the height of `figure` in page.css.
const SET_COLORS = ["#ffd43b", "#66d9e8", "#ff8fc7", "#8ce99a", "#ffa94d", "#c0a8ff", "#d8f57a", "#ff9b9b"];
const STATUS_BY_IS_NAMED = new Map([
  [true, ["success", "named"]],
  [false, ["failure", "not named"]],
  [null, ["unchecked", "not checked"]],
]);

const filterSelect = document.getElementById("filter");
const searchInput = document.getElementById("search");
const rangeStatus = document.getElementById("range");
const previousButton = document.getElementById("previous");
const nextButton = document.getElementById("next");

// evaluation/report_page.py defines the keys of a row.
const rows = JSON.parse(document.getElementById("rows").textContent);
const thumbnailElements = [...document.querySelectorAll("[data-thumbnail-id]")];
const thumbnailById = new Map(thumbnailElements.map((element) => [element.dataset.thumbnailId, element]));
const hasRanks = rows.some((row) => row.rank > 0);
const checkNames = [...new Set(rows.flatMap((row) => Object.keys(row.checks)))];
const predicateByFilter = new Map([
  ["all rows", () => true],
  ["failures", (row) => hasError(row) || checkNames.some((checkName) => hasFailedCheck(row, checkName))],
  ["errors", hasError],
  ...checkNames.map((checkName) => [`${checkName} missed`, (row) => hasFailedCheck(row, checkName)]),
]);
let pageStartIndex = 0;

function hasError(row) {
  return row.error !== null;
}

function hasFailedCheck(row, checkName) {
  const [, isCompliant] = row.checks[checkName] ?? [];
  return isCompliant === false;
}

function getSearchText(row) {
  const caption = row.segments.map(([text]) => text).join("");
  return `${row.imageId} ${caption}`.toLowerCase();
}

// A string in `children` becomes a text node, so table contents are never parsed as markup.
function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  element.className = className;
  element.append(...children);
  return element;
}

function applySetColor(element, setIndex) {
  element.style.setProperty("--set-color", SET_COLORS[setIndex % SET_COLORS.length]);
  return element;
}

function renderBox([left, top, right, bottom], [width, height], [setIndex, name, , isNamed]) {
  const label = createElement("span", "", `${setIndex} ${name}`);
  const element = createElement("div", isNamed === false ? "box unnamed" : "box", label);
  const insets = [top / height, 1 - right / width, 1 - bottom / height, left / width];
  element.style.inset = insets.map((fraction) => `${100 * Math.max(fraction, 0)}%`).join(" ");
  return applySetColor(element, setIndex);
}

function renderFigure(row) {
  const thumbnail = thumbnailById.get(row.thumbnailId);
  if (!thumbnail) return createElement("figure", "", "No image");
  const [width, height] = thumbnail.dataset.originalSize.split(" ").map(Number);
  const image = new Image();
  image.src = `data:image/webp;base64,${thumbnail.textContent}`;
  image.alt = row.imageId;
  const frame = createElement("div", "image-frame", image);
  frame.style.aspectRatio = `${width}/${height}`;
  frame.style.width = `min(100%, ${(FIGURE_HEIGHT * width) / height}px)`;
  for (const regionSet of row.regionSets) {
    const [, , boxes] = regionSet;
    frame.append(...boxes.map((box) => renderBox(box, row.imageSize ?? [width, height], regionSet)));
  }
  return createElement("figure", "", frame);
}

function renderSegment([text, setIndex]) {
  return setIndex === null ? text : applySetColor(createElement("mark", "", text), setIndex);
}

function renderCheck([checkName, [description, isCompliant]]) {
  const symbol = isCompliant ? "\u2713" : "\u2717";
  const text = description ? `${checkName}: ${description}` : checkName;
  return createElement("li", isCompliant ? "success" : "failure", `${symbol} ${text}`);
}

function renderRegionSet([setIndex, name, , isNamed]) {
  const [className, status] = STATUS_BY_IS_NAMED.get(isNamed);
  const swatch = applySetColor(createElement("span", "swatch", `${setIndex}`), setIndex);
  return createElement("li", className, swatch, name ? ` ${name}: ${status}` : ` ${status}`);
}

function renderRow(row) {
  const caption = createElement("p", "", ...row.segments.map(renderSegment));
  const scoreList = createElement("ul", "", ...Object.entries(row.checks).map(renderCheck));
  if (row.regionNw !== null) scoreList.append(createElement("li", "", `NW ${row.regionNw.toFixed(2)}`));
  const article = createElement("article", "", renderFigure(row), caption);
  if (hasError(row)) article.append(createElement("p", "failure", row.error));
  article.append(
    createElement("ul", "region-sets", ...row.regionSets.map(renderRegionSet)),
    scoreList,
    ...row.references.map((reference) => createElement("small", "", `Reference: ${reference}`)),
    createElement("small", "", `Row ${row.rowIndex}${hasRanks ? `, rank ${row.rank}` : ""} \u00b7 ${row.imageId}`),
  );
  return article;
}

function showPage(startIndex) {
  pageStartIndex = startIndex;
  const query = searchInput.value.toLowerCase();
  const matchesFilter = predicateByFilter.get(filterSelect.value);
  const matchingRows = rows.filter((row) => matchesFilter(row) && getSearchText(row).includes(query));
  const pageRows = matchingRows.slice(startIndex, startIndex + ROWS_PER_PAGE);
  const endIndex = startIndex + pageRows.length;
  document.querySelector("main").replaceChildren(...pageRows.map(renderRow));
  rangeStatus.textContent = pageRows.length ? `${startIndex + 1}\u2013${endIndex} of ${matchingRows.length}` : "No rows";
  previousButton.disabled = startIndex === 0;
  nextButton.disabled = endIndex >= matchingRows.length;
  scrollTo(0, 0);
}

for (const [filterName, predicate] of predicateByFilter) {
  filterSelect.append(new Option(`${filterName} (${rows.filter(predicate).length})`, filterName));
}
filterSelect.onchange = () => showPage(0);
searchInput.oninput = () => showPage(0);
previousButton.onclick = () => showPage(pageStartIndex - ROWS_PER_PAGE);
nextButton.onclick = () => showPage(pageStartIndex + ROWS_PER_PAGE);
showPage(0);
