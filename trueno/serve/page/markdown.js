// Turns the Markdown that models write into elements. HTML in it stays text, and no image is fetched.

import { copyButton, element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^\s`]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const MAX_DEPTH = 12;

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes its block off the front of `lines`, or returns nothing if another starts there.
const READERS = [fence, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (isBlank(lines[0])) {
      lines.shift();
      continue;
    }
    for (const read of READERS) {
      const node = read(lines, depth);
      if (node) {
        nodes.push(node);
        break;
      }
    }
  }
  return nodes;
}

function fence(lines) {
  const [, indent, mark, language] = lines[0].match(FENCE) ?? [];
  if (!mark) return;
  lines.shift();
  const closes = new RegExp(`^\\s*${mark}+\\s*$`);
  const body = takeWhile(lines, (line) => !closes.test(line));
  lines.shift();
  const code = body.map((line) => dedent(line, indent.length)).join("\n");
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(code));
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}

function heading(lines) {
  const [, hashes, text] = lines[0].match(HEADING) ?? [];
  if (!hashes) return;
  lines.shift();
  return element(`h${Math.min(hashes.length + 1, 6)}`, {}, ...inline(text)); // The page has the h1.
}

function rule(lines) {
  if (!RULE.test(lines[0])) return;
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  if (quoted.length) return element("blockquote", {}, ...blocks(quoted, depth + 1));
}

function list(lines, depth) {
  const [, indent, marker] = lines[0].match(ITEM) ?? [];
  if (!marker) return;
  const isNumbered = (text) => /^\s*\d/.test(text);
  const node = isNumbered(marker) ? element("ol", { start: parseInt(marker) }) : element("ul");
  while (lines.length && ITEM.test(lines[0]) && isNumbered(lines[0]) === isNumbered(marker)) {
    const width = lines[0].match(ITEM)[0].length;
    const first = lines.shift().slice(width);
    const rest = takeWhile(lines, (line) => isBlank(line) || line.search(/\S/) > indent.length);
    const content = [first, ...rest.map((line) => dedent(line, width))];
    node.append(element("li", {}, ...blocks(content, depth + 1)));
  }
  return node;
}

function table(lines) {
  if (!startsTable(lines)) return;
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  const rows = body.map((line) => row(line, "td"));
  return element("table", {}, element("thead", {}, row(head, "th")), element("tbody", {}, ...rows));
}

function paragraph(lines) {
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));
  const first = lines.shift();
  const rest = takeWhile(lines, (line) => !isBlank(line) && !startsBlock(line) && !startsTable(lines));
  return element("p", {}, ...inline([first, ...rest].join("\n")));
}

// Spans have a longest length, so that a text full of unclosed marks cannot stall the page.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#>-])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\]\n]{1,300})\]\((?<address>https?:\/\/[^\s)]{1,2000})\)/,
    /\*\*(?=\S)(?<strong>.{1,2000}?\*?)(?<=\S)\*\*/,
    /~~(?=\S)(?<del>.{1,2000}?)(?<=\S)~~/,
    // Marks inside a word, as in snake_case or 2*3*4, are no emphasis.
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,2000}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "gs",
);

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, address, strong, del, em }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (strong) return element("strong", {}, ...inline(strong));
  if (del) return element("del", {}, ...inline(del));
  if (em) return element("em", {}, ...inline(em));
  return element("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, label);
}

function takeWhile(lines, accepts) {
  const taken = [];
  while (lines.length && accepts(lines[0])) taken.push(lines.shift());
  return taken;
}

const isBlank = (line) => !line.trim();
const startsTable = (lines) => lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "");
const dedent = (line, width) => line.replace(new RegExp(`^ {0,${width}}`), "");
