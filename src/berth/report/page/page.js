"use strict";
const MOST_LISTED = 12;
const pods = JSON.parse(document.getElementById("pods").textContent);
const nodes = [...document.querySelectorAll(".pool b")];
const list = document.getElementById("found");

function has(text, wanted) {
  return text.toLowerCase().includes(wanted);
}

function search(wanted) {
  const foundPods = wanted ? pods.filter(([name]) => has(name, wanted)) : [];
  const foundNodes = wanted ? nodes.filter((node) => has(node.dataset.name, wanted)) : [];
  const lit = new Set([...foundPods.map(([, node]) => node), ...foundNodes.map((node) => node.dataset.name)]);
  document.body.classList.toggle("searching", wanted !== "");
  for (const node of nodes) node.classList.toggle("found", lit.has(node.dataset.name));
  for (const part of document.querySelectorAll("section, tbody tr")) part.hidden = !has(part.textContent, wanted);

  const lines = [
    ...foundNodes.slice(0, MOST_LISTED).map((node) => node.title),
    ...foundPods.slice(0, MOST_LISTED).map(([name, node]) => (node ? `${name} → ${node}` : `${name} has no node`)),
  ];
  const rest = foundNodes.length + foundPods.length - lines.length;
  if (rest) lines.push(`and ${rest.toLocaleString("en")} more`);
  if (wanted && !lines.length) lines.push("No node or planned pod has that in its name.");
  list.replaceChildren(...lines.map((line) => Object.assign(document.createElement("li"), { textContent: line })));
}

document.getElementById("search").addEventListener("input", (event) => search(event.target.value.trim().toLowerCase()));
