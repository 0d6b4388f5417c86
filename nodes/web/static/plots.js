// The energy profile and the helix, on canvases that track their CSS size.

const MARGIN_PX = 12;
const HELIX_TILT = 0.3;
const DEPTH_LAYER_COUNT = 6;

function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const size = [width, height].map((side) => Math.round(side * devicePixelRatio));
  if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  context.globalAlpha = 1;
  context.lineJoin = context.lineCap = "round";
  const style = getComputedStyle(canvas);
  return { context, width, height, getColor: (name) => style.getPropertyValue(`--${name}`) };
}

function tracePath(context, points) {
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
}

function drawDot(context, [x, y], radius) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
}

const findMax = (values) => values.reduce((a, b) => Math.max(a, b), 1e-9);

export function drawProfile(canvas, { profile, indices, top, first, last, still }) {
  const { context, width, height, getColor } = prepareCanvas(canvas);
  const baseline = height - MARGIN_PX;
  const scale = still ? 0 : (baseline - MARGIN_PX) / findMax(profile);
  const points = profile.map((energy, i) => [
    MARGIN_PX + ((width - 2 * MARGIN_PX) * (indices[i] - first)) / Math.max(1, last - first),
    baseline - energy * scale,
  ]);

  context.fillStyle = context.strokeStyle = getColor("teal");
  context.lineWidth = 1.8;
  tracePath(context, points);
  context.stroke();
  tracePath(context, [[points[0][0], baseline], ...points, [points.at(-1)[0], baseline]]);
  context.globalAlpha = 0.16;
  context.fill();

  context.fillStyle = context.strokeStyle = getColor("gold");
  context.globalAlpha = context.lineWidth = 1;
  const marked = new Set(still ? [] : top);
  for (const point of points.filter((_, i) => marked.has(indices[i]))) {
    tracePath(context, [point, [point[0], baseline]]);
    context.stroke();
    drawDot(context, point, 4);
  }
}

/** `points` are MKR rows (x, y, time). Time is the vertical axis, and x and y rotate by `angle`. */
export function drawHelix(canvas, points, angle, { isLocked }) {
  const { context, width, height, getColor } = prepareCanvas(canvas);
  if (!points.length) return;
  const radius = findMax(points.map(([a, b]) => Math.hypot(a, b)));
  const maxTime = findMax(points.map((point) => Math.abs(point[2])));
  const halfWidth = Math.min(width / 2 - MARGIN_PX, height * 0.5);
  const halfHeight = height / 2 - MARGIN_PX / 2 - halfWidth * HELIX_TILT;
  const [cos, sin] = [Math.cos(angle) / radius, Math.sin(angle) / radius];
  const projected = points.map(([a, b, time]) => {
    const depth = a * sin + b * cos;
    const x = width / 2 + (a * cos - b * sin) * halfWidth;
    return [x, height / 2 - (time / maxTime) * halfHeight + depth * halfWidth * HELIX_TILT, depth];
  });

  const ageGradient = context.createLinearGradient(0, height, 0, 0);
  ageGradient.addColorStop(0.15, getColor(isLocked ? "blue" : "dim"));
  ageGradient.addColorStop(0.85, getColor(isLocked ? "teal" : "dim"));
  context.strokeStyle = ageGradient;
  context.lineCap = "butt";
  const layers = Array.from({ length: DEPTH_LAYER_COUNT }, () => new Path2D()); // from far to near
  projected.slice(1).forEach(([x, y, depth], i) => {
    const layer = layers[Math.round(((depth + 1) / 2) * (DEPTH_LAYER_COUNT - 1))];
    layer.moveTo(projected[i][0], projected[i][1]);
    layer.lineTo(x, y);
  });
  layers.forEach((layer, i) => {
    context.globalAlpha = 0.3 + (0.7 * i) / (DEPTH_LAYER_COUNT - 1);
    context.lineWidth = 1.2 + (1.4 * i) / (DEPTH_LAYER_COUNT - 1);
    context.stroke(layer);
  });
  context.globalAlpha = 1;
  context.fillStyle = getColor("gold");
  drawDot(context, projected.at(-1), 3.5);
}
