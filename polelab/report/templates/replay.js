// Replays logged episodes of the test and of training checkpoints. It only draws the log's rows, and simulates nothing.
"use strict";
const MOTOR_COLOR = "#0072b2";
const PUSH_COLOR = "#b36b00";
const MUTED_COLOR = "#555";
const LIMIT_COLOR = "#b00020";
const TARGET_COLOR = "#009e73";
const CURSOR_COLOR = "#1a1a1a";
const ARROW_PATH = "M0 -2H24V-6L34 0L24 6V2H0Z";
const REFERENCE_PATH = "M0 12L8 29H-8Z";

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Append and return an element in the namespace (SVG or HTML) of `parent`.
function appendElement(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  element.textContent = text;
  return setAttributes(element, attributes);
}

function computeMaxAbs(values) {
  return values.reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0);
}

// Draw the track and the cart in the SVG `scene`, `width` pixels wide.
// Return a function that moves the cart to a row index of `episode`.
function drawScene(scene, width, episode, { plant, target }) {
  const { push, reference } = episode;
  const poleLengthM = 2 * plant.half_length_m;
  const passesHorizontal = computeMaxAbs(episode.theta) > 90;
  const halfWidthM = Math.max(computeMaxAbs(episode.x), computeMaxAbs(reference ?? [target])) + poleLengthM;
  const pixelsPerMeter = Math.min(width / 2 / halfWidthM, (passesHorizontal ? 110 : 160) / poleLengthM);
  const poleLengthPx = poleLengthM * pixelsPerMeter;
  const trackY = poleLengthPx + 15;
  const height = trackY + Math.max(passesHorizontal ? poleLengthPx + 15 : 0, 45);
  const toPixelX = (x) => width / 2 + x * pixelsPerMeter;

  scene.replaceChildren();
  setAttributes(scene, { viewBox: `0 0 ${width} ${height}` });
  const limit = plant.x_limit_m;
  appendElement(scene, "line", { x1: toPixelX(-limit), x2: toPixelX(limit), y1: trackY, y2: trackY, stroke: MUTED_COLOR });
  for (const x of new Set([-limit, 0, target, limit])) {
    let stroke = MUTED_COLOR;
    if (x === target && !reference) stroke = TARGET_COLOR;
    if (Math.abs(x) === limit) stroke = LIMIT_COLOR;
    const tickX = toPixelX(x);
    appendElement(scene, "line", { x1: tickX, x2: tickX, y1: trackY - 8, y2: trackY + 28, stroke });
    appendElement(scene, "text", { x: tickX, y: trackY + 41, "text-anchor": "middle", fill: MUTED_COLOR }, `${x} m`);
  }
  appendElement(scene, "text", { x: 2, y: 14, fill: MOTOR_COLOR }, "\u2192 the motor");
  if (push.force) appendElement(scene, "text", { x: 2, y: 30, fill: PUSH_COLOR }, "\u2192 the push");
  let referenceMarker = null;
  if (reference) {
    appendElement(scene, "text", { x: width - 2, y: 14, "text-anchor": "end", fill: TARGET_COLOR }, "\u25b2 the reference");
    referenceMarker = appendElement(scene, "path", { class: "reference", d: REFERENCE_PATH, fill: TARGET_COLOR });
  }

  const cart = appendElement(scene, "g", {});
  appendElement(cart, "rect", { x: -24, y: -11, width: 48, height: 22, rx: 3, fill: "#333" });
  const poleStyle = { stroke: "#c98f4f", "stroke-width": 7, "stroke-linecap": "round" };
  const pole = appendElement(cart, "line", { y2: -poleLengthPx, ...poleStyle });
  appendElement(cart, "circle", { r: 4, fill: "#8fa3d6" });
  const motorArrow = appendElement(cart, "path", { d: ARROW_PATH, fill: MOTOR_COLOR });
  const pushArrow = appendElement(cart, "path", { d: ARROW_PATH, fill: PUSH_COLOR });

  return function updateScene(rowIndex) {
    const time = episode.t[rowIndex];
    const pushDirection = push.from <= time && time < push.until ? Math.sign(push.force) : 0;
    setAttributes(cart, { transform: `translate(${toPixelX(episode.x[rowIndex])} ${trackY})` });
    setAttributes(pole, { transform: `rotate(${episode.theta[rowIndex]})` });
    setAttributes(motorArrow, { transform: `translate(0 20) scale(${episode.force[rowIndex] / plant.force_n} 1)` });
    setAttributes(pushArrow, { transform: `scale(${1.5 * pushDirection} 1.5) translate(-51 0)` });
    if (referenceMarker) setAttributes(referenceMarker, { transform: `translate(${toPixelX(reference[rowIndex])} ${trackY})` });
  };
}

// Draw theta against time in the SVG `chart`, `width` pixels wide.
// Return a function that moves the cursor to a row index of the episode.
function drawChart(chart, width, { t, theta, push }) {
  const left = 44;
  const right = width - 8;
  const centerY = 68;
  const halfHeight = 50;
  const duration = t.at(-1);
  const maxTheta = Number((1.05 * computeMaxAbs(theta) || 1).toPrecision(2));
  const toPixelX = (time) => left + ((right - left) * time) / (duration || 1);
  const toPixelY = (angle) => centerY - (halfHeight * angle) / maxTheta;
  const top = toPixelY(maxTheta);
  const bottom = toPixelY(-maxTheta);

  chart.replaceChildren();
  setAttributes(chart, { viewBox: `0 0 ${width} 140` });
  appendElement(chart, "text", { x: left, y: 11, fill: MUTED_COLOR }, "theta (deg)");
  for (const angle of [maxTheta, 0, -maxTheta]) {
    const y = toPixelY(angle);
    appendElement(chart, "line", { x1: left, x2: right, y1: y, y2: y, stroke: "#ddd" });
    appendElement(chart, "text", { x: left - 5, y: y + 4, "text-anchor": "end", fill: MUTED_COLOR }, angle);
  }
  appendElement(chart, "text", { x: left, y: 135, fill: MUTED_COLOR }, "0 s");
  appendElement(chart, "text", { x: right, y: 135, "text-anchor": "end", fill: MUTED_COLOR }, `${duration} s`);
  if (push.force && push.from < duration) {
    const pushX = toPixelX(push.from);
    const pushWidth = Math.max(2, toPixelX(Math.min(push.until, duration)) - pushX);
    const pushLabel = `the push: ${push.force} N at ${push.from} s`;
    appendElement(chart, "rect", { x: pushX, y: top, width: pushWidth, height: 2 * halfHeight, fill: "#f3cf80" });
    appendElement(chart, "text", { x: right, y: 11, "text-anchor": "end", fill: PUSH_COLOR }, pushLabel);
  }

  const pathCommands = t.map((time, rowIndex) => {
    // Start a new line segment where theta wraps between +180 and -180 degrees.
    const isContinuous = rowIndex > 0 && Math.abs(theta[rowIndex] - theta[rowIndex - 1]) < 180;
    return `${isContinuous ? "L" : "M"}${toPixelX(time)} ${toPixelY(theta[rowIndex])}`;
  });
  appendElement(chart, "path", { d: pathCommands.join(""), fill: "none", stroke: MOTOR_COLOR, "stroke-width": 1.3 });
  const cursor = appendElement(chart, "line", { class: "cursor", y1: top, y2: bottom, stroke: CURSOR_COLOR });
  const marker = appendElement(chart, "circle", { r: 3.5, fill: CURSOR_COLOR });

  return function updateChart(rowIndex) {
    const x = toPixelX(t[rowIndex]);
    setAttributes(cursor, { x1: x, x2: x });
    setAttributes(marker, { cx: x, cy: toPixelY(theta[rowIndex]) });
  };
}

// Append an option group to `menu`, unless `episodes` is empty. `getName` returns the name of an episode.
function appendEpisodeGroup(menu, label, episodes, getName) {
  if (!episodes.length) return;
  const group = appendElement(menu, "optgroup", { label });
  for (const episode of episodes) {
    appendElement(group, "option", {}, episode.failed ? `${getName(episode)}: ${episode.end}` : getName(episode));
  }
}

function formatCheckpointName({ steps, best, t }) {
  return `After ${steps.toLocaleString("en")} steps${best ? " (best)" : ""}, ${t.at(-1).toFixed(1)} s`;
}

// Connect the controls of one `.replay` element to its JSON data, and show the first episode.
function initializeReplay(section) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const slider = section.querySelector(".slider");
  const playButton = section.querySelector(".play");
  const episodeMenu = section.querySelector(".episode");
  const speedMenu = section.querySelector(".speed");
  const scene = section.querySelector(".scene");
  const chart = section.querySelector(".chart");
  const readout = section.querySelector(".reading");
  const menuEpisodes = [...data.episodes, ...data.checkpoints];
  let episode;
  let updateCallbacks;
  let clock = null; // null while paused; otherwise the episode time at the latest frame, and that frame's timestamp

  function renderFrame() {
    const rowIndex = Number(slider.value);
    const timeLabel = `t = ${episode.t[rowIndex].toFixed(2)} s`;
    const labels = [
      timeLabel,
      `theta = ${episode.theta[rowIndex].toFixed(2)} deg`,
      `x = ${episode.x[rowIndex].toFixed(3)} m`,
      ...(episode.reference ? [`reference = ${episode.reference[rowIndex].toFixed(3)} m`] : []),
      rowIndex < slider.max ? `motor = ${episode.force[rowIndex]} N` : `end: ${episode.end}`,
    ];
    readout.replaceChildren();
    for (const label of labels) appendElement(readout, "span", {}, `${label} `);
    slider.setAttribute("aria-valuetext", timeLabel);
    for (const updateCallback of updateCallbacks) updateCallback(rowIndex);
  }

  function drawEpisode() {
    episode = menuEpisodes[episodeMenu.selectedIndex];
    slider.max = episode.t.length - 1;
    const width = section.clientWidth || 600;
    updateCallbacks = [drawScene(scene, width, episode, data), drawChart(chart, width, episode)];
    renderFrame();
  }

  function setPlaying(isPlaying) {
    if (isPlaying && slider.value === slider.max) slider.value = 0;
    if (isPlaying && !clock) requestAnimationFrame(advancePlayback);
    clock = isPlaying ? { episodeTimeS: episode.t[slider.value], timestampMs: performance.now() } : null;
    playButton.textContent = isPlaying ? "Pause" : "Play";
  }

  function advancePlayback() {
    if (!clock) return;
    const timestampMs = performance.now();
    const episodeTimeS = clock.episodeTimeS + (speedMenu.value * (timestampMs - clock.timestampMs)) / 1000;
    clock = { episodeTimeS, timestampMs };
    const nextIndex = episode.t.findIndex((time) => time > episodeTimeS);
    const hasEnded = nextIndex < 0;
    slider.value = hasEnded ? slider.max : nextIndex - 1;
    renderFrame();
    if (hasEnded) setPlaying(false);
    else requestAnimationFrame(advancePlayback);
  }

  appendEpisodeGroup(episodeMenu, "Test", data.episodes, ({ number }) => `Episode ${number}`);
  appendEpisodeGroup(episodeMenu, "Checkpoints", data.checkpoints, formatCheckpointName);
  playButton.addEventListener("click", () => setPlaying(!clock));
  slider.addEventListener("input", () => {
    setPlaying(false);
    renderFrame();
  });
  slider.addEventListener("keydown", (event) => {
    if (event.key !== " ") return;
    event.preventDefault();
    playButton.click();
  });
  episodeMenu.addEventListener("change", () => {
    setPlaying(false);
    slider.value = 0;
    drawEpisode();
  });
  window.addEventListener("resize", drawEpisode);
  window.addEventListener("pageshow", drawEpisode); // back navigation can restore the menu's selection
  section.hidden = false;
  drawEpisode();
}

document.querySelectorAll(".replay").forEach(initializeReplay);
