// The profile, and the tree of its paths. Nothing here touches the page.

const ROOT = -1;

// Reads the block that mod.rs describes.
async function readProfile(base64) {
  const packed = Uint8Array.fromBase64?.(base64) ?? bytesOf(atob(base64));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let at = 0;
  function number() {
    const first = bytes[at++];
    if (first < 128) return first;
    const second = bytes[at++];
    let value = (first & 127) | ((second & 127) << 7);
    if (second < 128) return value;
    for (let scale = 1 << 14; ; scale *= 128) {
      const byte = bytes[at++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  }
  const size = number();
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(at, (at += size))));

  const frames = new Uint32Array(header.frames);
  const starts = new Uint32Array(header.paths + 1);
  const threadOf = new Uint32Array(header.paths);
  const stateOf = new Uint8Array(header.paths);
  for (let path = 0, end = 0; path < header.paths; path++) {
    threadOf[path] = number();
    stateOf[path] = number();
    for (let from = starts[path - 1], shared = number(); shared > 0; shared--) frames[end++] = frames[from++];
    for (let more = number(); more > 0; more--) frames[end++] = number();
    starts[path + 1] = end;
  }

  const times = new Float64Array(header.samples);
  const pathOf = new Uint32Array(header.samples);
  const weights = new Uint32Array(header.samples);
  for (let sample = 0, time = 0; sample < header.samples; sample++) {
    times[sample] = time += number();
    pathOf[sample] = number();
    weights[sample] = number();
  }
  const labels = header.labels.map(([text, home, colour]) => ({ text, home, colour }));
  return { ...header, labels, frames, starts, threadOf, stateOf, times, pathOf, weights };
}

function bytesOf(text) {
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

// Each path's weight, in a stretch of time and on one thread or on all. A wait's weight is its length.
function weigh(profile, [from, to], thread) {
  const { times, pathOf, weights, threadOf, isOffCpu } = profile;
  const sums = new Float64Array(profile.paths);
  for (let sample = 0; sample < times.length && times[sample] <= to; sample++) {
    const start = times[sample];
    const weight = isOffCpu
      ? Math.min(to, start + weights[sample]) - Math.max(from, start)
      : start >= from ? weights[sample] : 0;
    if (weight > 0 && (thread === null || threadOf[pathOf[sample]] === thread)) sums[pathOf[sample]] += weight;
  }
  return sums;
}

// A million paths would make a tree of gigabytes, so a node gets its children only when it is drawn.
// Each node is a run of `order`, which is sorted a level at a time.
class Tree {
  constructor(profile, sums, { byState, isInverted }) {
    const { frames, starts, threadOf, stateOf, threads, states } = profile;
    const parts = [
      (path) => threads[threadOf[path]][0],
      byState && !profile.isOffCpu && ((path) => states[stateOf[path]][0]),
      (path) => threads[threadOf[path]][1],
      profile.showsThreads && ((path) => threads[threadOf[path]][2]),
    ].filter(Boolean);
    const head = parts.length;
    // One past the last label stands for the end of a path.
    const end = profile.labels.length;
    this.labelAt = (path, depth) => {
      const length = head + starts[path + 1] - starts[path];
      if (depth >= length) return end;
      const index = isInverted ? length - 1 - depth : depth;
      return index < head ? parts[index](path) : frames[starts[path] + index - head];
    };
    Object.assign(this, { profile, sums, isInverted, end });

    const order = new Uint32Array(sums.length);
    let count = 0;
    let weight = 0;
    for (let path = 0; path < sums.length; path++) {
      if (sums[path] > 0) order[count++] = path;
      weight += sums[path];
    }
    this.order = order.subarray(0, count);
    this.scratch = new Uint32Array(count);
    this.keys = new Uint32Array(count);
    this.counts = new Uint32Array(end + 1);
    this.totals = new Float64Array(end + 1);
    this.root = { label: ROOT, depth: 0, from: 0, to: count, weight, parent: null };
  }

  children(node) {
    if (node.children) return node.children;
    const { order, scratch, keys, counts, totals, sums, labelAt, end } = this;
    const seen = [];
    for (let index = node.from; index < node.to; index++) {
      const label = (keys[index] = labelAt(order[index], node.depth));
      if (counts[label]++ === 0) seen.push(label);
      totals[label] += sums[order[index]];
    }
    const { labels } = this.profile;
    const text = (label) => labels[label]?.text ?? "";
    seen.sort(this.isInverted ? (a, b) => totals[b] - totals[a] : (a, b) => (text(a) < text(b) ? -1 : 1));

    let next = node.from;
    const children = seen.map((label) => {
      const from = next;
      next += counts[label];
      counts[label] = from;
      return { label, depth: node.depth + 1, from, to: next, weight: totals[label], parent: node };
    });
    if (seen.length > 1) {
      for (let index = node.from; index < node.to; index++) scratch[counts[keys[index]]++] = order[index];
      order.set(scratch.subarray(node.from, node.to), node.from);
    }
    node.own = totals[end];
    for (const label of seen) counts[label] = totals[label] = 0;
    return (node.children = children.filter((child) => child.label !== end));
  }

  // The deepest node along a list of labels.
  find(labels) {
    let node = this.root;
    for (const label of labels) {
      const child = this.children(node).find((child) => child.label === label);
      if (!child) break;
      node = child;
    }
    return node;
  }

  // The weight of the paths that have any of the marked labels.
  matching(isMarked) {
    let weight = 0;
    for (const path of this.order) {
      let label;
      for (let depth = 0; (label = this.labelAt(path, depth)) !== this.end && !isMarked[label]; depth++);
      if (label !== this.end) weight += this.sums[path];
    }
    return weight;
  }
}

