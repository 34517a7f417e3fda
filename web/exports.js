// Markdown and CSV, escaped as in nodes/benchmark/exports.py. They are written here from the stored
// cells, because finished text in a shared workflow could hold markup and formulas.

const MARKUP = /[\\`*_[\]<>|&~#!$]/g;
const FORMULA = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/;

const plain = (text) => String(text).trim().replace(/\s+/g, " ").replace(MARKUP, "\\$&");

function cell(value) {
  let text = String(value);
  if (FORMULA.test(text) && !/^-[0-9.]+(e-[0-9]+)?$/.test(text)) text = `'${text}`;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export function markdown(summary) {
  const tables = summary.sweep ? [summary.sweep, ...summary.tables] : summary.tables;
  const blocks = [`**${plain(summary.headline)}** ${plain(summary.rest)}`, plain(summary.job)];
  for (const [heading, ...rows] of tables) {
    const lines = [heading.map(plain), heading.map(() => "---"), ...rows.map((row) => row.map(plain))];
    blocks.push(lines.map((line) => `| ${line.join(" | ")} |`).join("\n"));
  }
  if (summary.notes.length) blocks.push(summary.notes.map((note) => `- ${plain(note)}`).join("\n"));
  return `${blocks.join("\n\n")}\n`;
}

export const csv = (rows) => rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");
