const NARROW_PX = 600;
const TOUCH = matchMedia("(pointer: coarse)").matches;
const CONFIG = {
  displaylogo: false,
  showSendToCloud: false,
  doubleClick: TOUCH ? false : "reset",  // two taps on neighbouring points are not a double click
  displayModeBar: TOUCH ? false : "hover",
  modeBarButtons: [["toImage", "resetScale2d"]],
};
const isShown = element => !element.closest("[hidden], details:not([open])");

function draw() {
  for (const box of [...document.querySelectorAll(".wide")].filter(isShown)) {
    box.classList.remove("stacked");
    box.classList.toggle("stacked", box.scrollWidth > box.clientWidth + 1);
  }
  for (const chart of [...document.querySelectorAll(".chart")].filter(isShown)) {
    if (!chart.data || chart.layout.width !== chart.clientWidth) plot(chart);
  }
}

function plot(chart) {
  const {data, layout, spans} = JSON.parse(chart.nextElementSibling.textContent);
  const controls = [...chart.closest(".filtered")?.querySelectorAll("select") ?? []];
  const shown = data.filter(trace => controls.every((select, at) => trace.meta[at] === select.selectedIndex));
  const narrow = chart.clientWidth < NARROW_PX;
  layout.width = chart.clientWidth;
  layout.modebar = {orientation: "v", bgcolor: "rgba(0,0,0,0)", color: "#66707e", activecolor: "#1c2430"};
  if (TOUCH) layout.dragmode = false;  // so that a swipe scrolls the page
  else if (!narrow) layout.margin = {...layout.margin, r: Math.max(layout.margin?.r ?? 0, 32)};  // the toolbar's column
  if (narrow) {
    layout.legend = {...layout.legend, orientation: "v", x: 0, y: 1, xanchor: "left", yanchor: "top"};
    layout.font = {...layout.font, size: 11};
    layout.hoverlabel = {...layout.hoverlabel, font: {size: 11}};
  }
  chart.classList.toggle("narrow", narrow);
  Plotly.newPlot(chart, shown, layout, CONFIG);
  const entries = narrow ? [...chart.querySelectorAll(".legend .traces")] : [];
  chart.previousElementSibling.replaceChildren(...entries.map(entry => key(chart, entry)));
  if (spans.length) nameSpans(chart, spans);
}

// plotly clips a legend to the plot's width, so a narrow page copies its entries into text that wraps.
function key(chart, entry) {
  const {index, legendgroup} = entry.__data__[0].trace;
  const button = document.createElement("button");
  button.innerHTML = '<svg width="34" height="16" viewBox="3 -8 34 16"></svg>';
  button.firstChild.append(entry.querySelector(".layers").cloneNode(true));
  button.firstChild.firstChild.removeAttribute("transform");
  button.append(entry.querySelector(".legendtext").textContent);
  button.addEventListener("click", () => {
    const show = button.ariaPressed === "false";
    const group = chart.data.flatMap((trace, at) => at === index || (legendgroup && String(trace.legendgroup) === legendgroup) ? [at] : []);
    button.ariaPressed = show;
    Plotly.restyle(chart, {visible: show || "legendonly"}, group);
  });
  return button;
}

// plotly names the nearest point, which on a timeline is often another bar than the one under the pointer.
function nameSpans(chart, spans) {
  const tip = chart.parentNode.querySelector(".tip") ?? chart.parentNode.appendChild(document.createElement("div"));
  tip.className = "tip";
  tip.hidden = true;
  chart.onpointermove = chart.onpointerdown = event => {
    const {xaxis, yaxis} = chart._fullLayout, box = chart.getBoundingClientRect();
    const left = event.clientX - box.left - xaxis._offset, top = event.clientY - box.top - yaxis._offset;
    const x = xaxis.p2l(left), row = Math.round(yaxis.p2l(top));
    const inside = left >= 0 && left <= xaxis._length && top >= 0 && top <= yaxis._length;
    let found = null, nearest = xaxis.p2l(left + 3) - x;
    const hidden = new Set(chart.data.filter(trace => trace.visible === "legendonly").map(trace => trace.name));
    for (const span of inside ? spans.filter(one => !hidden.has(one[4])) : []) {
      const distance = Math.max(span[1] - x, x - span[2], 0);
      const shorter = !found || span[2] - span[1] < found[2] - found[1];
      if (span[0] === row && (distance < nearest || (distance === nearest && shorter))) [found, nearest] = [span, distance];
    }
    tip.hidden = !found;
    if (!found) return;
    tip.textContent = found[3];
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(event.clientX - box.left + 10, box.width - tip.offsetWidth))}px`;
    tip.style.top = `${event.clientY - box.top + chart.offsetTop + 16}px`;
  };
  chart.onmouseleave = () => { tip.hidden = true; };
}

// Drop-downs with one label move together, so that a choice outlives a change in the drop-down above it.
const choices = [...document.querySelectorAll(".choice > label > select")];
for (const changed of choices) {
  changed.addEventListener("change", () => {
    for (const select of choices.filter(one => one.parentNode.firstChild.data === changed.parentNode.firstChild.data)) {
      if (select !== changed && [...select.options].some(option => option.value === changed.value)) select.value = changed.value;
      const sections = select.closest(".choice").querySelectorAll(":scope > section");
      sections.forEach((section, index) => { section.hidden = index !== select.selectedIndex; });
    }
    draw();
  });
}
for (const group of document.querySelectorAll(".filtered")) {
  group.addEventListener("change", () => group.querySelectorAll(".chart").forEach(plot));
}
for (const details of document.querySelectorAll("details")) details.addEventListener("toggle", draw);
addEventListener("resize", draw);
matchMedia("print").addEventListener("change", draw);
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  draw();
});
draw();
